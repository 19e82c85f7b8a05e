"""What differs between async and blocking code. `scripts/build-blocking-api` makes all the rest from one source."""

import asyncio
import inspect
import math
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Annotated, Any, BinaryIO, TypeVar

from pydantic import Field

from kernelexec import background
from kernelexec.api.handles import SessionHandle
from kernelexec.backends.execution import Execution
from kernelexec.errors import OptionError
from kernelexec.models import Event
from kernelexec.operations import Operation
from kernelexec.operations.base import MAX_POLL_SECONDS
from kernelexec.options import Arguments

T = TypeVar("T")
Content = bytes | str | os.PathLike[str] | BinaryIO
AsyncContent = Content | AsyncIterable[bytes]

_NEEDS_LOOP = "An async stream needs an async session: use executor.async_session()"


class AsyncCaller:
    """Waits for a session on the caller's event loop."""

    def __init__(self, session: SessionHandle) -> None:
        self.session = session

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Returns the loop on which the caller's async host tools run."""
        return asyncio.get_running_loop()

    async def perform(self, operation: Operation[T]) -> T:
        return await self.wait(self.session.perform(operation))

    @staticmethod
    async def wait(future: Future[T]) -> T:
        return await background.wait(future)

    def follow(self, execution: Execution) -> AsyncIterator[Event]:
        return execution.follow()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function that may block, or may be async, as the `read` of a web framework's upload is."""
        returned = await asyncio.to_thread(function, *arguments)
        return await returned if inspect.isawaitable(returned) else returned

    async def notify(self, callback: Callable[[str], object], text: str) -> None:
        if inspect.isawaitable(returned := callback(text)):
            await returned

    def chunks_of(self, content: object) -> AsyncIterable[bytes] | None:
        """Returns a file's content if it is an async stream."""
        return content if isinstance(content, AsyncIterable) else None


class Caller:
    """Waits for a session by blocking."""

    loop = None

    def __init__(self, session: SessionHandle) -> None:
        self.session = session

    def perform(self, operation: Operation[T]) -> T:
        return self.session.perform(operation).result()

    @staticmethod
    def wait(future: Future[T]) -> T:
        return future.result()

    def follow(self, execution: Execution) -> Iterator[Event]:
        return execution.follow_blocking()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        returned = function(*arguments)
        if inspect.iscoroutine(returned):
            returned.close()  # Python would warn that it was never awaited.
        if inspect.isawaitable(returned):
            raise OptionError(_NEEDS_LOOP)
        return returned

    def notify(self, callback: Callable[[str], object], text: str) -> None:
        callback(text)

    def chunks_of(self, content: object) -> Iterable[bytes] | None:
        if isinstance(content, AsyncIterable):
            raise OptionError(_NEEDS_LOOP)
        return None


class _Patience(Arguments):
    timeout: Annotated[float, Field(ge=0)] | None


def polls(timeout: float | None) -> Generator[float, None, None]:
    """Yields how long each of a series of requests may wait, until `timeout` has passed. There is at least one."""
    _Patience.check(timeout=timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield max(0, min(MAX_POLL_SECONDS, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return
