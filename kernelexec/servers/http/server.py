"""Hands each request to the protocol that it is in, and runs on uvicorn until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import time
from collections.abc import Generator

import uvicorn
from fastapi import Request
from starlette.types import Message, Receive, Scope, Send

from kernelexec.background import close_in_forks, wait
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.remote.http.protocol import MAX_ID_BYTES
from kernelexec.servers.http import e2b, monitoring, native, open_webui, vertex
from kernelexec.servers.http.connections import is_streamed
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.listening import origin_of
from kernelexec.system import native as native_calls

MAX_HELD_BYTES = 2**30
"""The bodies of all requests in progress may take this much."""
# Longer than clients and load balancers keep an idle connection, so that none sends on one as we close it.
_KEEP_ALIVE_SECONDS = 75
_LAST_REQUESTS_SECONDS = 0.25
_LAST_REPLIES_SECONDS = 2

logger = logging.getLogger("kernelexec")


class Application:
    def __init__(self, service: Service) -> None:
        # Our own API comes last, and claims whatever is left.
        self._views = [protocol.make_view(service) for protocol in (open_webui, vertex, e2b, native)]
        self._metrics = service.metrics
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, held = time.perf_counter(), 499, 0

        async def receive_within_budget() -> Message:
            nonlocal held
            message = await receive()
            size = 0 if is_streamed(scope) else len(message.get("body", b""))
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


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # Uvicorn would stop listening at once, and then die of the signal.


def serve(service: Service, listener: socket.socket) -> None:
    """Signals stay caught after this returns, so that none cuts the saving of sessions short."""
    monitoring.log_to_stderr()
    close_in_forks(listener)
    asyncio.run(_serve(service, listener))


async def _serve(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        Application(service),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_REPLIES_SECONDS,
        h11_max_incomplete_event_size=4 * MAX_ID_BYTES,
    )
    server, signals = _Uvicorn(config), _catch_signals()

    async def stop_when_told() -> None:
        await signals.get()
        try:
            await service.drain(hurry=lambda: not signals.empty())
            # Closing the listener resets the connections that wait there, and their clients could not tell whether
            # their calls had run. So no more are let in, and the last ones get their refusal.
            with contextlib.suppress(OSError):
                native_calls.refuse_new_connections(listener)
            await asyncio.sleep(_LAST_REQUESTS_SECONDS)
        finally:
            server.should_exit = True

    chores = [asyncio.create_task(each) for each in (_warm_up(service), service.end_expired_leases(), stop_when_told())]
    print(f"Listening on {origin_of(listener)}", file=sys.stderr, flush=True)
    try:
        await server.serve([listener])
    finally:
        for chore in chores:
            chore.cancel()


def _catch_signals() -> asyncio.Queue[int]:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()

    def catch(number: int, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(signals.put_nowait, number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, catch)
    return signals


async def _warm_up(service: Service) -> None:
    try:
        with contextlib.suppress(ClosedError):
            await wait(service.pool.warm_up())
    except KernelExecError as error:
        logger.warning("No kernel could be started: %s", str(error))
