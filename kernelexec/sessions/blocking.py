"""The blocking facade. It is safe from any thread, including one that runs an event loop."""

import contextlib
import queue
from collections.abc import Callable, Collection, Generator, Mapping
from typing import TYPE_CHECKING, Any, Self

from kernelexec.backend.cell import Cell, FilePath, InputFiles
from kernelexec.backend.service import Service
from kernelexec.errors import OptionError
from kernelexec.launchers import Launcher
from kernelexec.models import Event, ExecutionResult, FileInfo, ResultEvent, SessionInfo, TextEvent, VariableInfo
from kernelexec.sessions.handles import NO_DEFAULT, PoolHandle, SessionHandle

if TYPE_CHECKING:
    from nbformat import NotebookNode

TextCallback = Callable[[str], object]


class Session:
    """A kernel and a workspace that last from call to call. Calls run in the order in which they arrive."""

    def __init__(self, handle: SessionHandle) -> None:
        """Get one from `SessionManager.session` or an executor's `session`."""
        self._handle = handle

    @property
    def session_id(self) -> str:
        return self._handle.session_id

    def run(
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
        """Runs a cell. The callbacks get text as it is printed, in the calling thread."""
        return run_cell(
            self._handle,
            self._handle.owner.cell(code, language, timeout, atomic, input_files, env),
            on_stdout,
            on_stderr,
        )

    def stream(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Generator[Event, None, None]:
        """Runs a cell and yields what happens, the result last. Closing the generator early interrupts the cell."""
        return _stream_cell(self._handle, self._handle.owner.cell(code, language, timeout, atomic, input_files, env))

    def interrupt(self) -> bool:
        """Stops the running cell, and returns whether there was one."""
        return self._handle.interrupt().result()

    def restart(self) -> None:
        """Stops the running cell and replaces the kernel. Files stay, and seeds are applied again."""
        self._handle.restart().result()

    def undo(self, steps: int = 1) -> None:
        """Takes back finished cells, up to `undo_depth`: their variables, and files in an engine-made workspace."""
        self._handle.undo(steps).result()

    def fork(self, new_session_id: str) -> "Session":
        """An independent session with copies of this one's variables and files."""
        return Session(self._handle.fork(new_session_id).result())

    def hibernate(self) -> list[str]:
        """Saves the session in the `state_dir` and ends its kernel. Its next call wakes it, in any process.

        Returns notices that name what could not be saved, such as a generator. If something that can be saved was
        not, this raises `StateError`, and the session stays live.
        """
        return self._handle.hibernate().result()

    def install(self, packages: str | Collection[str]) -> None:
        """Adds packages, such as `"scipy>=1.12"`, to this session alone. The host fetches their wheels."""
        self._handle.install(packages).result()

    def set_variable(self, name: str, value: object, *, language: str = "python") -> None:
        self._handle.set_variable(name, value, language).result()

    def get_variable(self, name: str, default: Any = NO_DEFAULT, *, language: str = "python") -> Any:
        """A copy of the live value. Without a default, a missing name raises `VariableNotFoundError`."""
        return self._handle.get_variable(name, default, language).result()

    def variables(self, *, language: str = "python") -> list[VariableInfo]:
        return self._handle.variables(language).result()

    def describe(self, max_chars: int = 4000) -> str:
        """The variables and files in a few lines, for a prompt."""
        return self._handle.describe(max_chars).result()

    def to_notebook(self) -> "NotebookNode":
        """The cells so far with their outputs, as a notebook that `nbformat.write` or `json.dump` can save."""
        return self._handle.to_notebook().result()

    def write_file(self, path: FilePath, content: bytes | str) -> None:
        self._handle.write_file(path, content).result()

    def read_file(self, path: FilePath) -> bytes:
        return self._handle.read_file(path).result()

    def list_files(self) -> list[FileInfo]:
        return self._handle.list_files().result()

    def close(self) -> None:
        """Ends the kernel and removes a workspace that the engine made. With a `state_dir`, hibernates instead."""
        self._handle.close().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Session({self.session_id!r})"


class SessionManager:
    """Starts a kernel for each session id, and reuses it."""

    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str) -> Session:
        """The session with this id, which is made on first use."""
        return Session(SessionHandle(self._handle, session_id))

    def sessions(self) -> list[SessionInfo]:
        return self._handle.sessions().result()

    def delete(self, session_id: str) -> bool:
        """Ends a session and forgets it, saved state included. Returns whether it existed."""
        return self._handle.delete(session_id).result()

    def warm_up(self) -> None:
        """Returns once new sessions start at full speed. Otherwise that happens soon after the first one."""
        self._handle.warm_up().result()

    def close(self) -> None:
        self._handle.close().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_callbacks(on_stdout: TextCallback | None, on_stderr: TextCallback | None) -> dict[str, TextCallback]:
    callbacks = {name: each for name, each in (("stdout", on_stdout), ("stderr", on_stderr)) if each is not None}
    for name, callback in callbacks.items():
        if not callable(callback):
            raise OptionError(f"Invalid on_{name}: it should be callable")
    return callbacks


def run_cell(
    session: SessionHandle, cell: Cell, on_stdout: TextCallback | None, on_stderr: TextCallback | None
) -> ExecutionResult:
    callbacks = check_callbacks(on_stdout, on_stderr)
    with contextlib.closing(_stream_cell(session, cell, live=bool(callbacks))) as events:
        for event in events:
            if isinstance(event, TextEvent) and event.type in callbacks:
                callbacks[event.type](event.text)
    assert isinstance(event, ResultEvent)
    return event.result


def _stream_cell(session: SessionHandle, cell: Cell, *, live: bool = True) -> Generator[Event, None, None]:
    events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    cell.on_event = events.put if live else None
    result = session.run(cell)
    try:
        result.add_done_callback(lambda _: events.put(None))
        yield from iter(events.get, None)
    except BaseException:
        session.abandon(cell, result)
        raise
    yield ResultEvent(result=result.result())
