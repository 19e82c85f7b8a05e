"""The ASGI application: hands each request to the protocol that it is in."""

from fastapi import Request
from starlette.types import Receive, Scope, Send

from kernelexec.servers.http import e2b, native, vertex
from kernelexec.servers.http.service import Service


class Application:
    def __init__(self, service: Service) -> None:
        # Our own API comes last, and claims whatever is left.
        self._views = [vertex.make_view(service), e2b.make_view(service), native.make_view(service)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        await next(view for view in self._views if view.claims(request)).serve(scope, receive, send)
