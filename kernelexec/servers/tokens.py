"""Bearer tokens, and the sessions that belong to each."""

import hashlib
import hmac
import os
import secrets
import sys
from collections.abc import Collection, Iterable

from kernelexec.errors import OptionError
from kernelexec.remote.http.protocol import check_token

TOKEN_VARIABLE = "KERNELEXEC_TOKEN"


class Tokens:
    """The tokens that a server accepts. Each has a scope, which is the same in every process."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._scopes = {_digest(token): _derive_scope(token) for token in map(_check, tokens)}

    @classmethod
    def choose(cls, given: Iterable[str] | None = None) -> "Tokens":
        """Uses the given tokens, else the one in the environment, else a new one, which is printed to stderr."""
        if tokens := list(given or ()):
            return cls(tokens)
        if token := os.environ.get(TOKEN_VARIABLE):
            return cls([token])
        token = f"e2b_{secrets.token_hex(24)}"  # Some of E2B's clients refuse a key of any other form.
        print(f"Token: {token}", file=sys.stderr, flush=True)
        return cls([token])

    @property
    def scopes(self) -> Collection[str]:
        return self._scopes.values()

    def scope_of(self, token: str) -> str | None:
        """Returns a token's scope, or None if it is not accepted.

        The time taken reveals nothing about those that are.
        """
        presented = _digest(token.strip())
        matches = [scope for digest, scope in self._scopes.items() if hmac.compare_digest(digest, presented)]
        return matches[0] if matches else None


def scoped_session_id(scope: str, session_id: str) -> str:
    """Returns the executor's id for a client's session. Scopes have one length, so no id reaches into another scope."""
    return f"{scope}:{session_id}"


def without_scope(scope: str, message: str) -> str:
    """Removes the scope from the session ids in one of the executor's messages, since no client knows it."""
    return message.replace(scoped_session_id(scope, ""), "") if scope else message


def _check(token: str) -> str:
    try:
        return check_token(token)
    except ValueError as error:
        raise OptionError(f"Invalid token: {error}") from None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _derive_scope(token: str) -> str:
    # A scope is saved with its sessions, and a fast hash would give away a token that a person chose.
    return hashlib.scrypt(token.encode(), salt=b"kernelexec scope", n=2**14, r=8, p=1, dklen=16).hex()
