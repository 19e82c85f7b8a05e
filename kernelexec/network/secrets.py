"""Values that cells may use and never see: putting them into a request, and taking them out of anything else."""

import base64
import contextlib
import copy
import hashlib
import html
import json
import re
from collections.abc import Iterable, Mapping
from typing import Self
from urllib.parse import quote, quote_plus

from kernelexec.errors import OptionError
from kernelexec.network.rules import HTTPS_PORT, AllowList, Rule

MIN_CHARACTERS, MAX_CHARACTERS = 8, 16_384
MAX_SECRETS = 100

_MASK = "[REDACTED]"
_TLS_PORTS = (HTTPS_PORT, 8443)
# Text in these needs no label, since a client can tell them by their zeros.
_WIDE_CHARSETS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Go, Gson and .NET write these characters as numbers.
_ESCAPED_IN_JSON = (("<>&", "x"), ("<>&='", "x"), ("<>&'+\"`", "X"))
_BASIC = re.compile(rb"basic +([A-Za-z0-9+/]+=*)", re.IGNORECASE)


class Secret:
    """A value that is put into cells' HTTP and HTTPS requests to `hosts`, outside the sandbox.

    It goes over plain HTTP only to a host that is given with its port, other than 443 and 8443.
    Cells get a placeholder, which is replaced in a request's headers and URL, and with `in_body` in its body too.
    With no hosts, the value is only scrubbed from what enters the sandbox and from audit events.
    """

    __slots__ = ("_hosts", "_value", "in_body")

    def __init__(self, value: str, hosts: Iterable[str] = (), *, in_body: bool = False) -> None:
        # One that was read from a file often ends in a line break.
        self._value = value.strip() if isinstance(value, str) else ""
        if not MIN_CHARACTERS <= len(self._value) <= MAX_CHARACTERS or re.search("[\ud800-\udfff]", self._value):
            raise OptionError(
                f"A secret should be text of {MIN_CHARACTERS} to {MAX_CHARACTERS:,} characters. "
                "A shorter one would be found in ordinary data."
            )
        try:
            self._hosts = AllowList([hosts] if isinstance(hosts, str) else hosts)
        except (TypeError, ValueError) as error:
            raise OptionError(f"Invalid hosts for a secret: {error}") from None
        if any(rule.host == "*" for rule in self._hosts.rules):
            raise OptionError("A secret cannot be for every host, since a cell could then send it anywhere")
        self.in_body = in_body is True

    @property
    def hosts(self) -> list[str]:
        """Returns the hosts to which it may be sent."""
        return self._hosts.entries

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and to_json(self) == to_json(other)

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"Secret(hosts={self.hosts})"


def to_json(secret: Secret) -> dict[str, object]:
    """Returns a secret with its value, for its way to a server."""
    return {"value": secret._value, "hosts": secret.hosts, "in_body": secret.in_body}


def placeholder(name: str) -> str:
    """Returns what cells have in a secret's place. It depends only on the name, so saved variables stay valid."""
    return f"secret-{name}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def require_reachable(secrets: Mapping[str, Secret], network: bool | list[str]) -> None:
    """Raises `OptionError` for a secret that no request could be given."""
    for name, secret in secrets.items():
        for rule in secret._hosts.rules:
            if not (
                isinstance(network, list) and AllowList(network).overlaps(Rule(rule.host, rule.port or HTTPS_PORT))
            ):
                raise OptionError(f"The secret {name} is for {rule}, so network has to be a list that allows that host")


class Injector:
    """Puts the secrets for one host and port into requests."""

    def __init__(self, secrets: Mapping[str, Secret], host: str, port: int, *, is_secure: bool) -> None:
        self._secrets: dict[bytes, Secret] = {}
        self._withheld: list[bytes] = []
        for name, secret in secrets.items():
            ports = {rule.port for rule in secret._hosts.rules if port in rule.ports and rule.names(host)}
            # The cell chooses the scheme, so it takes a port that was named for plain HTTP to allow that.
            if ports and (is_secure or (port in ports and port not in _TLS_PORTS)):
                self._secrets[placeholder(name).encode()] = secret
            elif ports:
                self._withheld.append(placeholder(name).encode())
        self.takes_bodies = any(each.in_body for each in self._secrets.values())

    def __bool__(self) -> bool:
        """Tells whether the host is a secret's, and so could echo one, even if this connection may carry none."""
        return bool(self._secrets or self._withheld)

    def is_withheld_from(self, *parts: bytes) -> bool:
        """Tells whether parts of a request have a placeholder that only HTTPS would have had replaced."""
        return any(stand_in in (_credentials(part) or part) for stand_in in self._withheld for part in parts)

    def in_target(self, target: bytes) -> bytes:
        path, mark, query = target.partition(b"?")
        for stand_in, secret in self._secrets.items():
            path = path.replace(stand_in, quote(secret._value, safe=":@").encode())
            query = query.replace(stand_in, quote(secret._value, safe="").encode())
        return path + mark + query

    def in_header(self, value: bytes) -> bytes:
        if (plain := _credentials(value)) and (filled := self._as_it_is(plain)) != plain:
            return b"Basic " + base64.b64encode(filled)
        return self._as_it_is(value)

    def in_body(self, body: bytes, content_type: bytes) -> bytes:
        for stand_in, secret in self._secrets.items():
            text = secret._value
            if b"json" in content_type:
                text = json.dumps(text)[1:-1]
            elif b"urlencoded" in content_type:
                text = quote_plus(text)
            body = body.replace(stand_in, text.encode()) if secret.in_body else body
        return body

    def is_left_in(self, body: bytes) -> bool:
        """Tells whether a part of a body still has a placeholder."""
        return any(stand_in in body for stand_in in self._secrets)

    def _as_it_is(self, text: bytes) -> bytes:
        for stand_in, secret in self._secrets.items():
            text = text.replace(stand_in, secret._value.encode())
        return text


def _credentials(value: bytes) -> bytes | None:
    """Returns the user and the password in a header's value, if that is for Basic authentication."""
    if basic := _BASIC.fullmatch(value):
        with contextlib.suppress(ValueError):
            return base64.b64decode(basic[1])
    return None


class Scrubber:
    """Finds secrets as they are and in the usual encodings: for URLs, JSON, HTML, Python's `repr` and base64.

    Each of those is found in UTF-8, UTF-16, UTF-32 and Latin-1.
    """

    def __init__(self, *groups: Mapping[str, Secret]) -> None:
        self._names = {form: name for group in groups for name, each in group.items() for form in _forms(each._value)}
        self._narrow = self._encoded(["latin-1", "cp1252", "utf-8"])
        self._wide = self._encoded(_WIDE_CHARSETS)
        self._without_zeros = {form: form.translate(None, b"\0") for form in self._wide}

    def __bool__(self) -> bool:
        return bool(self._names)

    def also_in(self, charsets: Iterable[str]) -> Self:
        """Returns a scrubber that finds the secrets in these character sets too."""
        others = [each for each in charsets if not each.startswith("utf-")]
        if not others:
            return self
        wider = copy.copy(self)
        wider._narrow = self._encoded([*others, "latin-1", "cp1252", "utf-8"])
        return wider

    def scrub(self, data: bytes) -> bytes:
        """Puts placeholders in the secrets' place, so that a link to a next page still works."""
        for form, (stand_in, _) in self._possible_in(data).items():
            data = data.replace(form, stand_in)
        return data

    def mask(self, data: bytes) -> bytes:
        """Overwrites the secrets, and keeps the length."""
        for form, (_, mask) in self._possible_in(data).items():
            data = data.replace(form, mask)
        return data

    def scrub_text(self, text: str) -> str:
        return self.scrub(text.encode(errors="surrogatepass")).decode(errors="surrogatepass") if self else text

    def unfinished(self, data: bytes) -> int:
        """Returns how much of the end of a stream so far has to wait, since it could be the start of a secret.

        That does not depend on whether it is, or a cell could guess a secret a character at a time. Whole lines do not
        wait, so server-sent events are not delayed.
        """
        longest = max(map(len, self._wide), default=1)
        if b"\0" in data:  # In a wide character set, the byte of a line break can be a part of another character.
            return min(longest - 1, len(data))
        return min(longest - 1, len(data) - data.rfind(b"\n") - 1)

    def _possible_in(self, data: bytes) -> dict[bytes, tuple[bytes, bytes]]:
        if b"\0" not in data:
            return self._narrow
        # A search for a wide form crawls through data with many zeros, so both are first compared without theirs.
        rest = data.translate(None, b"\0")
        present = {each for each in set(self._without_zeros.values()) if each in rest}
        return {form: it for form, it in self._wide.items() if self._without_zeros[form] in present} | self._narrow

    def _encoded(self, charsets: Iterable[str]) -> dict[bytes, tuple[bytes, bytes]]:
        """Maps each form to its placeholder and its mask. The longest comes first, since one may hold another."""
        found = {}
        for charset in charsets:
            for text, name in self._names.items():
                with contextlib.suppress(UnicodeError, LookupError):
                    form = text.encode(charset)
                    mask = _MASK.ljust(len(form), "*").encode(charset)[: len(form)]
                    found[form] = placeholder(name).encode(charset), mask
        return dict(sorted(found.items(), key=lambda each: -len(each[0])))


def _forms(value: str) -> set[str]:
    escaped = json.dumps(value)[1:-1]
    quoted = [quote(value), quote(value, safe=""), quote(value, safe=":@"), quote_plus(value)]
    texts = {
        value,
        escaped,
        escaped.replace("/", "\\/"),
        json.dumps(value, ensure_ascii=False)[1:-1],
        html.escape(value),
        value.encode().decode("latin-1"),  # Servers read a header in that way.
        json.dumps(value.encode().decode("latin-1"))[1:-1],
    }
    texts |= {*quoted, *(re.sub("%..", lambda found: found[0].lower(), each) for each in quoted)}
    texts |= {repr(value)[1:-1], repr(value.encode())[2:-1]}
    texts |= {quote(quote(value, safe=""), safe=""), quote(value, safe="!#$%&'()*+,/:;=?@[]~")}
    for characters, digits in _ESCAPED_IN_JSON:
        texts.add(
            "".join(f"\\u{ord(each):04{digits}}" if each in characters else json.dumps(each)[1:-1] for each in value)
        )
    # A stream is passed on a line at a time, so each line of a key file is looked for by itself too.
    texts |= {line.strip() for line in value.splitlines() if len(line.strip()) >= 2 * MIN_CHARACTERS}
    # In base64, the characters that do not depend on the neighbours, for each of the three ways to be aligned.
    for before in range(3):
        padded = bytes(before) + value.encode()
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            texts.add(encode(padded)[-(-before * 8 // 6) : len(padded) * 8 // 6].decode())
    return texts
