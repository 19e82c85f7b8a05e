"""stdio and streamable HTTP."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import Any

import uvicorn
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend, RequireAuthMiddleware
from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.authentication import AuthenticationMiddleware

from kernelexec.servers.listening import host_of, origin_of
from kernelexec.servers.mcp.calls import MAX_FILE_BYTES
from kernelexec.servers.tokens import Tokens

# JSON spends up to six bytes on one of text.
MAX_BODY_BYTES = 6 * MAX_FILE_BYTES + 4 * 2**20


async def serve_stdio(server: Server[Any]) -> None:
    """Serves until stdin ends. Meanwhile the SDK sends anything else that is printed to stderr."""
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def url_of(listener: socket.socket) -> str:
    return f"{origin_of(listener)}/mcp"


async def serve_http(
    server: Server[Any], listener: socket.socket, tokens: Tokens, public_hosts: Sequence[str] = ()
) -> None:
    """Serves until it is cancelled. `public_hosts` are the further names that lead here, such as a proxy's."""
    security = _security_for(listener, public_hosts)
    app = server.streamable_http_app(max_request_body_size=MAX_BODY_BYTES, transport_security=security)
    guarded = AuthenticationMiddleware(RequireAuthMiddleware(app, []), BearerAuthBackend(_Verifier(tokens)))
    config = uvicorn.Config(guarded, lifespan="off", ws="none", log_config=None, access_log=False)
    async with server.session_manager.run():
        await uvicorn.Server(config).serve([listener])


class _Verifier:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def verify_token(self, token: str) -> AccessToken | None:
        scope = self._tokens.scope_of(token)
        return None if scope is None else AccessToken(token=token, client_id=scope, scopes=[])


def _security_for(listener: socket.socket, public_hosts: Sequence[str]) -> TransportSecuritySettings:
    """Returns settings that refuse web pages of other origins.

    Beyond loopback, the names that lead here are unknown unless they are given.
    """
    names = ["localhost", "127.0.0.1", "[::1]", host_of(listener), *public_hosts]
    hosts = [*names, *(f"{name}:*" for name in names)]
    return TransportSecuritySettings(
        allowed_hosts=hosts,
        allowed_origins=[f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts],
        validate_host=bool(public_hosts) or ipaddress.ip_address(listener.getsockname()[0]).is_loopback,
    )
