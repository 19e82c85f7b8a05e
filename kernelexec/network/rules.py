"""Which hosts and ports a list allows, and which addresses a name may lead to. Nothing here does any I/O."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import idna

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

HTTP_PORT, HTTPS_PORT = 80, 443
MAX_RULES = 1000
MAX_PORTS = 24
"""A list may name this many different ports, since each takes some of the host's descriptors for each kernel."""

_ENTRY = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
# A last label that is a number would be read as an address, as in 0x7f.1.
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!(?:0x[0-9a-f]*|[0-9]+)$)[a-z0-9_-]{1,63}")
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")
# Some releases of Python call these global. The first is Azure's service for its own virtual machines.
_NOT_PUBLIC = [*map(ipaddress.ip_network, ("168.63.129.16/32", "192.0.0.0/24", "64:ff9b:1::/48", "fec0::/10"))]


def as_address(host: str) -> Address | None:
    """Returns the address that `host` spells, or None if it is a name."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def is_name(host: str) -> bool:
    """Tells whether text in lower case is a host's name."""
    return len(host) <= 253 and _NAME.fullmatch(host) is not None


def is_public(address: Address) -> bool:
    """Tells whether an address is on the internet, rather than private, loopback, link-local or reserved."""
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _TRANSLATED else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
    is_special = address.is_multicast or address.is_reserved or any(address in each for each in _NOT_PUBLIC)
    return address.is_global and not is_special


def endpoint(host: str, port: int | None) -> str:
    """Returns a host and a port as a list spells them."""
    name = f"[{host}]" if ":" in host else host
    return name if port is None else f"{name}:{port}"


def _in_ascii(host: str) -> str:
    """Spells a name as browsers and registries do. Python's own codec would turn straße into strasse, another host."""
    if host.isascii():
        return host.lower()
    try:
        labels = idna.uts46_remap(host, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except UnicodeError:
        return ""


@dataclass(frozen=True)
class Rule:
    """One entry of a list: a name, `*.name`, `*` or an address, with a port or else with those of the web."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, entry: object) -> Self:
        """Reads an entry, or raises `ValueError`."""
        text = entry.strip() if isinstance(entry, str) else ""
        if as_address(text) and ":" in text:
            text = f"[{text}]"
        if found := _ENTRY.fullmatch(text):
            host = _in_ascii(found["bracketed"] or found["host"]).removesuffix(".")
            port = int(found["port"]) if found["port"] else None
            address = as_address(host)
            is_address = address is not None and not (address.is_unspecified or address.is_multicast or "%" in host)
            if (is_address or host == "*" or is_name(host.removeprefix("*."))) and (port is None or 0 < port < 2**16):
                return cls(str(address or host), port)
        raise ValueError(
            f"{entry!r:.200} is not a host. Write 'api.example.com', '*.example.com' or 'db.internal:5432', "
            "with no scheme or path"
        )

    @property
    def ports(self) -> tuple[int, ...]:
        return (HTTP_PORT, HTTPS_PORT) if self.port is None else (self.port,)

    @property
    def is_pattern(self) -> bool:
        return self.host.startswith("*")

    @property
    def may_be_private(self) -> bool:
        """Tells whether the entry is exact enough to mean a private address: an address, or a name with its port."""
        return not self.is_pattern and (self.port is not None or as_address(self.host) is not None)

    def names(self, host: str) -> bool:
        """Tells whether the entry has this host, at any port."""
        if not self.is_pattern:
            return host == self.host
        if address := as_address(host):
            return self.host == "*" and is_public(address)
        return host.endswith(self.host[1:])

    def __str__(self) -> str:
        return endpoint(self.host, self.port)


class AllowList:
    """The hosts and ports that may be reached."""

    def __init__(self, entries: Iterable[object]) -> None:
        """Reads a list, or raises `ValueError`."""
        self.rules = list(dict.fromkeys(map(Rule.parse, entries)))
        if len(self.rules) > MAX_RULES or len({port for rule in self.rules for port in rule.ports}) > MAX_PORTS:
            raise ValueError(f"a list can have {MAX_RULES:,} entries and {MAX_PORTS} different ports")

    @property
    def entries(self) -> list[str]:
        return list(map(str, self.rules))

    def names(self, host: str) -> bool:
        return any(rule.names(host) for rule in self.rules)

    def allows(self, host: str, port: int) -> bool:
        return any(port in rule.ports and rule.names(host) for rule in self.rules)

    def may_dial(self, host: str, port: int, address: Address) -> bool:
        """Tells whether an allowed host may be reached at an address that its name has led to."""
        exact = (rule for rule in self.rules if rule.may_be_private and port in rule.ports)
        return is_public(address) or any(rule.host in (host, str(address)) for rule in exact)

    def covers(self, other: Rule) -> bool:
        """Tells whether this list allows all that an entry of another would."""
        able = [rule for rule in self.rules if rule.may_be_private or not other.may_be_private]
        return all(any(port in rule.ports and rule.names(other.host) for rule in able) for port in other.ports)

    def overlaps(self, other: Rule) -> bool:
        """Tells whether this list allows any of what an entry of another would."""
        return any(
            set(rule.ports) & set(other.ports) and (rule.names(other.host) or other.names(rule.host))
            for rule in self.rules
        )


def check_network(value: object) -> bool | list[str]:
    """Returns the `network` option in its normal form, or raises `ValueError`."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError("it should be True, False, or a list of hosts such as ['api.example.com']")
    return AllowList(value if isinstance(value, list | tuple) else sorted(value, key=str)).entries or False
