"""Runs the service on uvicorn until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Generator

import uvicorn

from kernelexec.backends.http.protocol import MAX_ID_BYTES
from kernelexec.background import close_in_forks, wait
from kernelexec.errors import KernelExecError
from kernelexec.servers.http import monitoring
from kernelexec.servers.http.app import Application
from kernelexec.servers.http.service import Service
from kernelexec.servers.listening import origin_of

# Longer than clients and load balancers keep an idle connection, so that none sends on one as we close it.
_KEEP_ALIVE_SECONDS = 75
_LAST_REPLIES_SECONDS = 2

logger = logging.getLogger("kernelexec")


class _Server(uvicorn.Server):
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
    server, signals = _Server(config), _catch_signals()

    async def stop_when_told() -> None:
        await signals.get()
        try:
            await service.drain(hurry=lambda: not signals.empty())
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
        await wait(service.pool.warm_up())
    except KernelExecError as error:
        logger.warning("No kernel could be started: %s", str(error))
