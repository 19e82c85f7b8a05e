"""The async facade. It works from any event loop, since the engine runs on its own."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import TYPE_CHECKING, Any, Self

from kernelexec.backend.cell import Cell, FilePath, InputFiles
from kernelexec.backend.service import Service
from kernelexec.background import wait
from kernelexec.launchers import Launcher
from kernelexec.models import Event, ExecutionResult, FileInfo, ResultEvent, SessionInfo, TextEvent, VariableInfo
from kernelexec.sessions.blocking import TextCallback, check_callbacks
from kernelexec.sessions.handles import NO_DEFAULT, PoolHandle, SessionHandle

if TYPE_CHECKING:
    from nbformat import NotebookNode


class AsyncSession:
    """The async twin of `Session`. Cancelling `run` interrupts its cell and leaves the session usable."""

    def __init__(self, handle: SessionHandle) -> None:
        """Get one from `AsyncSessionManager.session` or an executor's `async_session`."""
        self._handle = handle

    @property
    def session_id(self) -> str:
        return self._handle.session_id

    async def run(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
    ) -> ExecutionResult:
        """Runs a cell. The callbacks may be plain or async functions."""
        cell = self._handle.owner.cell(code, language, timeout, atomic, input_files, env)
        return await run_cell(self._handle, cell, on_stdout, on_stderr)

    def stream(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Event, None]:
        return _stream_cell(self._handle, self._handle.owner.cell(code, language, timeout, atomic, input_files, env))

    async def interrupt(self) -> bool:
        return await wait(self._handle.interrupt())

    async def restart(self) -> None:
        await wait(self._handle.restart())

    async def undo(self, steps: int = 1) -> None:
        await wait(self._handle.undo(steps))

    async def fork(self, new_session_id: str) -> "AsyncSession":
        return AsyncSession(await wait(self._handle.fork(new_session_id)))

    async def hibernate(self) -> list[str]:
        return await wait(self._handle.hibernate())

    async def install(self, packages: str | Collection[str]) -> None:
        await wait(self._handle.install(packages))

    async def set_variable(self, name: str, value: object, *, language: str = "python") -> None:
        await wait(self._handle.set_variable(name, value, language))

    async def get_variable(self, name: str, default: Any = NO_DEFAULT, *, language: str = "python") -> Any:
        return await wait(self._handle.get_variable(name, default, language))

    async def variables(self, *, language: str = "python") -> list[VariableInfo]:
        return await wait(self._handle.variables(language))

    async def describe(self, max_chars: int = 4000) -> str:
        return await wait(self._handle.describe(max_chars))

    async def to_notebook(self) -> "NotebookNode":
        return await wait(self._handle.to_notebook())

    async def write_file(self, path: FilePath, content: bytes | str) -> None:
        await wait(self._handle.write_file(path, content))

    async def read_file(self, path: FilePath) -> bytes:
        return await wait(self._handle.read_file(path))

    async def list_files(self) -> list[FileInfo]:
        return await wait(self._handle.list_files())

    async def close(self) -> None:
        await wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncSession({self.session_id!r})"


class AsyncSessionManager:
    """The async twin of `SessionManager`."""

    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str) -> AsyncSession:
        return AsyncSession(SessionHandle(self._handle, session_id))

    async def sessions(self) -> list[SessionInfo]:
        return await wait(self._handle.sessions())

    async def delete(self, session_id: str) -> bool:
        return await wait(self._handle.delete(session_id))

    async def warm_up(self) -> None:
        await wait(self._handle.warm_up())

    async def close(self) -> None:
        await wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def run_cell(
    session: SessionHandle, cell: Cell, on_stdout: TextCallback | None, on_stderr: TextCallback | None
) -> ExecutionResult:
    callbacks = check_callbacks(on_stdout, on_stderr)
    async with contextlib.aclosing(_stream_cell(session, cell, live=bool(callbacks))) as events:
        async for event in events:
            if isinstance(event, TextEvent) and event.type in callbacks:
                returned = callbacks[event.type](event.text)
                if inspect.isawaitable(returned):
                    await returned
    assert isinstance(event, ResultEvent)
    return event.result


async def _stream_cell(session: SessionHandle, cell: Cell, *, live: bool = True) -> AsyncGenerator[Event, None]:
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Event | None] = asyncio.Queue()

    def deliver(event: Event | None) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(events.put_nowait, event)

    cell.on_event, cell.loop = deliver if live else None, loop
    result = session.run(cell)
    try:
        result.add_done_callback(lambda _: deliver(None))
        while event := await events.get():
            yield event
    except BaseException:
        session.abandon(cell, result)
        raise
    yield ResultEvent(result=result.result())
