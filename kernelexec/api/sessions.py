"""The typed API of one session, blocking and async."""

from collections.abc import AsyncGenerator, Collection, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kernelexec import operations
from kernelexec.api import streaming
from kernelexec.api.handles import SessionHandle, check_session_id
from kernelexec.api.streaming import TextCallback
from kernelexec.backends.cell import InputFiles
from kernelexec.background import wait
from kernelexec.errors import VariableNotFoundError
from kernelexec.models import CheckpointInfo, Event, ExecutionResult, FileInfo, VariableInfo
from kernelexec.workspace.names import AnyPath

if TYPE_CHECKING:
    from nbformat import NotebookNode

T = TypeVar("T")

_NO_DEFAULT: Any = object()


class Session:
    """A kernel and a workspace that last from call to call.

    Calls run in the order in which they arrive, from any thread. Any of them raises `ClosedError` once the session
    or its executor is closed, `KernelError` if no kernel can be reached, `OptionError` for a bad argument, and
    `UnsupportedError` on an executor that lacks the feature.
    """

    def __init__(self, handle: SessionHandle) -> None:
        """Get a session from `SessionManager.session` or an executor's `session`, not from this constructor."""
        self._handle = handle

    @property
    def session_id(self) -> str:
        """Returns the id by which this session is found again."""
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
        """Runs a cell and returns its result. A cell that fails is a result too, and raises nothing.

        Args:
            code: The cell's source.
            language: A name from the executor's `get_supported_languages`, or an alias such as `js`.
            timeout: The seconds after which the cell is interrupted. The default is the executor's.
            atomic: Whether to roll back the variables and files if the cell fails.
            input_files: Files to write in the workspace first, as paths and their bytes or text.
            env: Environment variables for this cell alone.
            on_stdout: A function that gets text as it is printed, in the calling thread.
            on_stderr: The same for standard error.

        Raises:
            UnsupportedLanguageError: The language is unknown, or its runtime is missing.
            LimitError: The code or an input file is too large.
        """
        cell = self._handle.owner.cell(code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env)
        return streaming.run(self._handle, cell, on_stdout, on_stderr)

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
        """Runs a cell and yields its events, the result last. The arguments and errors are those of `run`.

        Closing the generator early interrupts the cell.
        """
        cell = self._handle.owner.cell(code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env)
        return streaming.stream(self._handle, cell)

    def interrupt(self) -> bool:
        """Stops the running cell, and returns whether there was one."""
        return self._handle.interrupt().result()

    def restart(self) -> None:
        """Stops the running cell and replaces the kernel. Files stay, and seeds are applied again."""
        self._perform(operations.Restart())

    def undo(self, steps: int = 1) -> None:
        """Takes back the last `steps` cells: their variables, and their files unless there is a `working_directory`.

        Raises `UndoError`, and changes nothing, if there are not that many within `undo_depth`.
        """
        self._perform(operations.Undo.check(steps=steps))

    def checkpoint(self, name: str) -> CheckpointInfo:
        """Keeps the variables, files and added packages as they are now, under `name`.

        Raises `CheckpointError` if the name is taken, `StateError` if the variables cannot be saved, and `LimitError`
        if there are too many checkpoints.
        """
        return self._perform(operations.Checkpoint.check(name=name))

    def restore(self, name: str) -> None:
        """Goes back to the checkpoint `name`, which stays. Raises `CheckpointError` if there is none."""
        self._perform(operations.Restore.check(name=name))

    def checkpoints(self) -> list[CheckpointInfo]:
        """Lists the checkpoints, oldest first."""
        return self._perform(operations.Checkpoints())

    def drop_checkpoint(self, name: str) -> None:
        """Removes the checkpoint `name`. Raises `CheckpointError` if there is none."""
        self._perform(operations.DropCheckpoint.check(name=name))

    def fork(self, new_session_id: str, *, at: str | None = None, reseed: bool = False) -> "Session":
        """Returns a new session with copies of this one's variables and files.

        Args:
            new_session_id: An id that no session has.
            at: The checkpoint to copy. The default is the session as it is now.
            reseed: Whether the copy draws other random numbers than this session will.

        Raises:
            SessionExistsError: The id is taken.
            CheckpointError: There is no checkpoint `at`.
            StateError: The variables cannot be saved.
        """
        return self.fork_many([check_session_id(new_session_id)], at=at, reseed=reseed)[0]

    def fork_many(self, session_ids: Iterable[str], *, at: str | None = None, reseed: bool = False) -> "list[Session]":
        """Returns a fork for each id, or raises as `fork` does and makes none."""
        return [Session(handle) for handle in self._handle.fork(session_ids, at, reseed).result()]

    def hibernate(self) -> list[str]:
        """Saves the session in the `state_dir` and ends its kernel. Its next call wakes it, in any process.

        Returns notices that name what could not be saved, such as a generator. If something that can be saved was
        not, this raises `StateError`, and the session stays live.
        """
        return self._handle.hibernate().result()

    def install(self, packages: str | Collection[str]) -> None:
        """Adds `packages`, such as `"scipy>=1.12"`, to this session alone. Raises `PackageError` if that fails."""
        self._perform(operations.Install.check(packages=packages))

    def set_variable(self, name: str, value: object, *, language: str = "python") -> None:
        """Sets the variable `name` in `language` to a copy of `value`.

        Raises `VariableError` if the name is invalid, or if the value cannot be sent or does not fit in memory.
        """
        self._perform(operations.SetVariable.check(name=name, value=value, language=language))

    def get_variable(self, name: str, default: Any = _NO_DEFAULT, *, language: str = "python") -> Any:
        """Returns a copy of the variable `name` in `language`, or `default` if there is no such variable.

        Raises `VariableNotFoundError` if there is no default either, and `VariableError` for a value that cannot be
        read. From a sandbox, only data can be read.
        """
        try:
            return self._perform(operations.GetVariable.check(name=name, language=language))
        except VariableNotFoundError:
            if default is _NO_DEFAULT:
                raise
            return default

    def variables(self, *, language: str = "python") -> list[VariableInfo]:
        """Lists the variables in `language`, each with its type and a summary."""
        return self._perform(operations.Variables.check(language=language))

    def describe(self, max_chars: int = 4000) -> str:
        """Returns the variables and files as text for a prompt, in at most `max_chars` characters."""
        return self._perform(operations.Describe.check(max_chars=max_chars))

    def to_notebook(self) -> "NotebookNode":
        """Returns the cells so far with their outputs, as a notebook that `nbformat.write` or `json.dump` can save."""
        return self._perform(operations.ToNotebook())

    def write_file(self, path: AnyPath, content: bytes | str) -> None:
        """Writes `content` to `path` in the workspace, and creates the folders above it. Text is written as UTF-8.

        Raises `PathError` for a path outside the workspace, and `LimitError` for a file that is too large.
        """
        self._perform(operations.WriteFile.check(path=path, content=content))

    def read_file(self, path: AnyPath) -> bytes:
        """Returns the content of the file at `path` in the workspace.

        Raises `WorkspaceFileNotFoundError` if there is none, and `PathError` for a path outside the workspace.
        """
        return self._perform(operations.ReadFile.check(path=path))

    def list_files(self) -> list[FileInfo]:
        """Lists the files in the workspace and its folders. Raises `LimitError` if there are too many."""
        return self._perform(operations.ListFiles())

    def close(self) -> None:
        """Ends the kernel and removes a workspace that the engine made. With a `state_dir`, hibernates instead."""
        self._handle.close().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Session({self.session_id!r})"

    def _perform(self, operation: operations.Operation[T]) -> T:
        return self._handle.perform(operation).result()


class AsyncSession:
    """A session for async code, on any event loop. Each method has the same arguments and errors as on `Session`."""

    def __init__(self, handle: SessionHandle) -> None:
        """Get a session from `AsyncSessionManager.session` or an executor's `async_session`."""
        self._handle = handle

    @property
    def session_id(self) -> str:
        """Returns the id by which this session is found again."""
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
        """Runs a cell and returns its result. The callbacks may be async. Cancelling the call interrupts the cell."""
        cell = self._handle.owner.cell(code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env)
        return await streaming.run_async(self._handle, cell, on_stdout, on_stderr)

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
        """Runs a cell and yields its events, the result last. Closing the generator early interrupts the cell."""
        cell = self._handle.owner.cell(code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env)
        return streaming.stream_async(self._handle, cell)

    async def interrupt(self) -> bool:
        """Stops the running cell, and returns whether there was one."""
        return await wait(self._handle.interrupt())

    async def restart(self) -> None:
        """Stops the running cell and replaces the kernel. Files stay, and seeds are applied again."""
        await self._perform(operations.Restart())

    async def undo(self, steps: int = 1) -> None:
        """Takes back the last `steps` cells, or raises `UndoError`."""
        await self._perform(operations.Undo.check(steps=steps))

    async def checkpoint(self, name: str) -> CheckpointInfo:
        """Keeps the variables, files and added packages as they are now, under `name`."""
        return await self._perform(operations.Checkpoint.check(name=name))

    async def restore(self, name: str) -> None:
        """Goes back to the checkpoint `name`, which stays."""
        await self._perform(operations.Restore.check(name=name))

    async def checkpoints(self) -> list[CheckpointInfo]:
        """Lists the checkpoints, oldest first."""
        return await self._perform(operations.Checkpoints())

    async def drop_checkpoint(self, name: str) -> None:
        """Removes the checkpoint `name`."""
        await self._perform(operations.DropCheckpoint.check(name=name))

    async def fork(self, new_session_id: str, *, at: str | None = None, reseed: bool = False) -> "AsyncSession":
        """Returns a new session with copies of this one's variables and files, as they are now or `at` a checkpoint."""
        return (await self.fork_many([check_session_id(new_session_id)], at=at, reseed=reseed))[0]

    async def fork_many(
        self, session_ids: Iterable[str], *, at: str | None = None, reseed: bool = False
    ) -> "list[AsyncSession]":
        """Returns a fork for each id, or raises and makes none."""
        return [AsyncSession(handle) for handle in await wait(self._handle.fork(session_ids, at, reseed))]

    async def hibernate(self) -> list[str]:
        """Saves the session and ends its kernel. Returns notices that name what could not be saved."""
        return await wait(self._handle.hibernate())

    async def install(self, packages: str | Collection[str]) -> None:
        """Adds `packages` to this session alone, or raises `PackageError`."""
        await self._perform(operations.Install.check(packages=packages))

    async def set_variable(self, name: str, value: object, *, language: str = "python") -> None:
        """Sets the variable `name` in `language` to a copy of `value`, or raises `VariableError`."""
        await self._perform(operations.SetVariable.check(name=name, value=value, language=language))

    async def get_variable(self, name: str, default: Any = _NO_DEFAULT, *, language: str = "python") -> Any:
        """Returns a copy of the variable `name`. A missing one gives `default`, or else `VariableNotFoundError`."""
        try:
            return await self._perform(operations.GetVariable.check(name=name, language=language))
        except VariableNotFoundError:
            if default is _NO_DEFAULT:
                raise
            return default

    async def variables(self, *, language: str = "python") -> list[VariableInfo]:
        """Lists the variables in `language`, each with its type and a summary."""
        return await self._perform(operations.Variables.check(language=language))

    async def describe(self, max_chars: int = 4000) -> str:
        """Returns the variables and files as text for a prompt, in at most `max_chars` characters."""
        return await self._perform(operations.Describe.check(max_chars=max_chars))

    async def to_notebook(self) -> "NotebookNode":
        """Returns the cells so far with their outputs, as a notebook."""
        return await self._perform(operations.ToNotebook())

    async def write_file(self, path: AnyPath, content: bytes | str) -> None:
        """Writes `content` to `path` in the workspace, and creates the folders above it."""
        await self._perform(operations.WriteFile.check(path=path, content=content))

    async def read_file(self, path: AnyPath) -> bytes:
        """Returns the content of the file at `path` in the workspace, or raises `WorkspaceFileNotFoundError`."""
        return await self._perform(operations.ReadFile.check(path=path))

    async def list_files(self) -> list[FileInfo]:
        """Lists the files in the workspace and its folders."""
        return await self._perform(operations.ListFiles())

    async def close(self) -> None:
        """Ends the kernel and removes a workspace that the engine made. With a `state_dir`, hibernates instead."""
        await wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncSession({self.session_id!r})"

    async def _perform(self, operation: operations.Operation[T]) -> T:
        return await wait(self._handle.perform(operation))
