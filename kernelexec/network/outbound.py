"""Where one of a sandbox's connections leads, and who is told what becomes of it."""

import socket
from collections.abc import Callable, Mapping

from kernelexec.network import upstream
from kernelexec.network.rules import AllowList, endpoint
from kernelexec.network.secrets import Injector, Scrubber, Secret
from kernelexec.network.upstream import Blocked, Proxy, Scheme, Unreachable


class OutboundConnection:
    """One connection to an allowed host and port."""

    def __init__(
        self,
        allowed: AllowList,
        host: str,
        port: int,
        get_secrets: Callable[[], tuple[Mapping[str, Secret], Scrubber]],
        on_connection: Callable[[str, int, str | None], None],
        on_notice: Callable[[str], None],
    ) -> None:
        self.allowed = allowed
        self.host = host
        self.port = port
        self.is_tunnel = False
        """This says whether its bytes are carried unread."""
        self.is_half_closed = False
        """This says whether the client has stopped sending. Whether it still awaits its response cannot be told."""
        self._get_secrets = get_secrets
        self._on_connection = on_connection
        self._on_notice = on_notice
        self._is_audited = False

    def secrets(self, *, is_secure: bool = True) -> tuple[Injector, Scrubber]:
        """Returns the secrets as they are now, since one may be replaced while a connection lasts."""
        secrets, scrubber = self._get_secrets()
        return Injector(secrets, self.host, self.port, is_secure=is_secure), scrubber

    def proxy(self, scheme: Scheme) -> Proxy | None:
        return Proxy.for_(scheme, self.host, self.port)

    async def connect(self, proxy: Proxy | None, *, tunnel: bool = True) -> socket.socket:
        """Returns a connection to the host, or without `tunnel` to the proxy. Raises `Blocked` or `Unreachable`."""
        opened = await upstream.connect(self.allowed, self.host, self.port, proxy, tunnel=tunnel)
        self.audit()
        return opened

    def audit(self, refusal: str | None = None) -> None:
        """Audits the connection once, and again for each request on it that is refused."""
        if refusal or not self._is_audited:
            self._on_connection(self.host, self.port, refusal)
        self._is_audited = True

    def advise(self, problem: str) -> None:
        """Has the cell's result say what the connection did."""
        self._on_notice(f"The connection to {endpoint(self.host, self.port)} {problem}.")

    def fail(self, error: Blocked | Unreachable) -> None:
        """Notes a failure. Call this before the client learns of it, so that the same cell's result can explain it."""
        is_refusal = isinstance(error, Blocked)
        self.advise(f"{'was refused' if is_refusal else 'failed'}: {error}")
        self.audit(str(error) if is_refusal else None)
