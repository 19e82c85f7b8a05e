"""The ASGI application: hands each request to the protocol that it is in."""

import time

from fastapi import Request
from starlette.types import Message, Receive, Scope, Send

from kernelexec.servers.http import e2b, native, vertex
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

MAX_HELD_BYTES = 2**30
"""Of the bodies of all requests in progress."""


class Application:
    def __init__(self, service: Service) -> None:
        # Our own API comes last, and claims whatever is left.
        self._views = [vertex.make_view(service), e2b.make_view(service), native.make_view(service)]
        self._metrics = service.metrics
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, held = time.perf_counter(), 499, 0

        async def receive_within_budget() -> Message:
            nonlocal held
            message = await receive()
            size = len(message.get("body", b""))
            # Small requests, such as an interrupt, get through however full we are.
            if size and held and self._held_bytes + size > MAX_HELD_BYTES:
                raise Refusal(503, f"The server holds {MAX_HELD_BYTES >> 20} MB of requests, which is its limit.")
            held += size
            self._held_bytes += size
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        request = Request(scope)
        view = next(view for view in self._views if view.claims(request))
        try:
            await view.serve(scope, receive_within_budget, send_and_note)
        finally:
            self._held_bytes -= held
            self._metrics.record(view.name, scope, status, time.perf_counter() - began)
