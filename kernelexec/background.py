"""The private event loop on which the engine runs, and its threads for blocking work."""

import asyncio
import contextlib
import io
import os
import socket
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

_starting = threading.Lock()
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_tasks: set[asyncio.Task[Any]] = set()
_lifelines: weakref.WeakSet[socket.socket | io.IOBase] = weakref.WeakSet()


def get_loop(purpose: str = "engine") -> asyncio.AbstractEventLoop:
    """Returns the loop for a purpose (engine, tools or network), and starts its thread on first use.

    Users' coroutines and downloads have loops of their own, so that they cannot stall every session.
    """
    if purpose not in _loops:
        with _starting:
            if purpose not in _loops:
                loop = asyncio.SelectorEventLoop()
                threading.Thread(target=loop.run_forever, name=f"kernelexec-{purpose}", daemon=True).start()
                _loops[purpose] = loop
    return _loops[purpose]


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts `work` from any thread. Work starts in the order in which it was submitted, and is never cancelled."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    async def deliver() -> None:
        try:
            future.set_result(await work)
        except BaseException as error:
            future.set_exception(error)

    get_loop().call_soon_threadsafe(lambda: start(deliver()))
    return future


def finished(result: T) -> Future[T]:
    """Returns a future that already has its result."""
    future: Future[T] = Future()
    future.set_result(result)
    return future


async def wait(future: Future[T]) -> T:
    """Awaits submitted work from a caller's own loop."""
    return await asyncio.wrap_future(future)


def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Starts `work` on another thread's loop, and returns a future of this one's. Cancelling that cancels the work."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def start(work: Coroutine[Any, Any, T], group: set[asyncio.Task[Any]] | None = None) -> asyncio.Task[T]:
    """Starts `work` on the running loop, which holds its tasks only weakly. It is in `group` until it ends."""
    task = asyncio.create_task(work)
    for holder in (_tasks,) if group is None else (_tasks, group):
        holder.add(task)
        task.add_done_callback(holder.discard)
    return task


def start_thread(purpose: str, work: Callable[[], T]) -> asyncio.Future[T]:
    """Starts blocking work in a thread of its own. If it hangs, neither `offload` nor the interpreter's exit waits."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def deliver() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=deliver, name=f"kernelexec-{purpose}", daemon=True).start()
    return asyncio.wrap_future(future)


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    """Cancels tasks of the running loop, and returns once they have ended. Their errors are dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def offload(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs blocking work in a thread."""
    try:
        done = get_loop().run_in_executor(None, lambda: function(*args, **kwargs))
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        return function(*args, **kwargs)
    return await done


class Signal:
    """Wakes the engine's coroutines that wait for something to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Has each waiter check its condition again."""
        self._event.set()
        self._event.clear()

    async def wait_for(self, condition: Callable[[], object], seconds: float | None) -> None:
        """Returns once `condition` is true, or after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()


def lifeline() -> tuple[socket.socket, socket.socket]:
    """Returns a socket pair whose far end sees EOF when this process ends, even if it has forked."""
    pair = socket.socketpair()
    close_in_forks(*pair)
    return pair


def close_in_forks(*resources: socket.socket | io.IOBase) -> None:
    """Has forked children close these sockets and locks, which must end with this process."""
    _lifelines.update(resources)


def _reset_in_child() -> None:
    global _starting
    _starting = threading.Lock()
    _loops.clear()
    for resource in list(_lifelines):
        resource.close()


os.register_at_fork(after_in_child=_reset_in_child)
