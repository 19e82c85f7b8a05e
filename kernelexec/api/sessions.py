"""The typed API of one session."""

import dataclasses
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from kernelexec.api import files, streaming
from kernelexec.api.files import Destination
from kernelexec.api.handles import SessionHandle, check_session_id
from kernelexec.api.jobs import AsyncJob
from kernelexec.api.processes import AsyncProcess, run_command
from kernelexec.api.streaming import TextCallback
from kernelexec.api.waiting import AsyncCaller, AsyncContent
from kernelexec.backends.cell import InputFiles
from kernelexec.errors import VariableNotFoundError
from kernelexec.models import (
    CheckpointInfo,
    CommandResult,
    Event,
    ExecutionResult,
    FileInfo,
    FileStatus,
    Script,
    Stale,
    TablePage,
    VariableInfo,
    Verification,
)
from kernelexec.operations import files as file_operations
from kernelexec.operations import lineage, sessions, state
from kernelexec.operations.jobs import ListJobs, unknown_job
from kernelexec.operations.processes import GetProcess, ListProcesses, Spawn
from kernelexec.tools import check_tools
from kernelexec.workspace.names import AnyPath

if TYPE_CHECKING:
    from nbformat import NotebookNode

CommandLine = str | Sequence[AnyPath]
_NO_DEFAULT: Any = object()


class AsyncSession:
    """A kernel and a workspace that last from call to call.

    Calls run in the order in which they arrive, from any thread, but commands and file calls do not wait for a
    running cell. Any call raises `ClosedError` once the session or its executor is closed, `KernelError` if no kernel
    can be reached, `OptionError` for a bad argument, and `UnsupportedError` on an executor that lacks the feature.
    """

    def __init__(self, handle: SessionHandle) -> None:
        """Get a session from an executor or a session manager, not from this constructor."""
        self._handle = handle
        self._caller = AsyncCaller(handle)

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
        table_rows: int = 0,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
    ) -> ExecutionResult:
        """Runs a cell and returns its result. A cell that fails is a result too, and raises nothing.

        If the call is cancelled or interrupted, so is the cell.

        Args:
            code: The cell's source.
            language: A name from the executor's `get_supported_languages`, or an alias such as `js`.
            timeout: The seconds after which the cell is interrupted. The default is the executor's.
            atomic: Whether to roll back the variables and files if the cell fails.
            input_files: Files to write in the workspace first, as paths and their bytes or text.
            env: Environment variables for this cell alone.
            table_rows: How many rows of each table that Python or SQL displays to return as data, in `Display.table`.
            on_stdout: A function that gets text as it is printed, in the calling thread. In async code it may be async.
            on_stderr: The same for standard error.

        Raises:
            UnsupportedLanguageError: The language is unknown, or its runtime is missing.
            LimitError: The code or an input file is too large.
        """
        cell = self._handle.owner.cell(
            code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env, table_rows=table_rows
        )
        return await streaming.run(self._caller, cell, on_stdout, on_stderr)

    async def _run_with_tools(self, code: str, tools: Mapping[str, Callable[..., Any]]) -> ExecutionResult:
        """Runs a Python cell that can call a framework's tools, which differ from cell to cell."""
        cell = dataclasses.replace(self._handle.owner.cell(code, "python"), tools=check_tools(tools))
        return await streaming.run(self._caller, cell)

    def stream(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
        table_rows: int = 0,
    ) -> AsyncGenerator[Event, None]:
        """Runs a cell and yields its events, the result last. The arguments and errors are those of `run`.

        Closing the generator early interrupts the cell.
        """
        cell = self._handle.owner.cell(
            code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env, table_rows=table_rows
        )
        return streaming.stream(self._caller, cell)

    async def submit(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
        table_rows: int = 0,
    ) -> AsyncJob:
        """Queues a cell and returns at once. It runs whether or not anyone waits. The arguments are those of `run`."""
        cell = self._handle.owner.cell(
            code, language, timeout=timeout, atomic=atomic, input_files=input_files, env=env, table_rows=table_rows
        )
        return await AsyncJob._submit(self._caller, cell)

    async def job(self, job_id: str) -> AsyncJob:
        """Returns the job with this id, whichever client has submitted it. Raises `NotFoundError` if there is none."""
        for job in await self.jobs(include_finished=True):
            if job.id == job_id:
                return job
        raise unknown_job(f"{job_id!s:.100}")

    async def jobs(self, *, include_finished: bool = False) -> list[AsyncJob]:
        """Lists the jobs that are running or waiting, oldest first."""
        jobs = await self._caller.perform(ListJobs())
        return [AsyncJob(self._caller, each.id) for each in jobs if include_finished or not each.finished]

    async def command(
        self,
        command: CommandLine,
        *,
        stdin: bytes | str | None = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output: int | None = None,
        pty: bool = False,
    ) -> CommandResult:
        """Runs a program in the session's sandbox, beside any running cell. One that fails is a result too.

        If the call is cancelled or interrupted, the program is killed.

        Args:
            command: Text for the shell, or a list of a program and its arguments, which no shell reads.
            stdin: All of its input. Text is sent as UTF-8.
            cwd: The folder to run in. The default is the workspace, to which a relative path is relative.
            env: Environment variables to add.
            timeout: The seconds after which it is killed, with all that it started. The default is the session's.
            max_output: The bytes to keep of each of stdout and stderr. The default is 16 MB.
            pty: Whether it runs in a terminal, all of whose output is `stdout`.

        Raises:
            ProcessError: It could not be started, as when `cwd` is missing.
        """
        return await run_command(
            self._caller,
            command=command,
            stdin=stdin,
            cwd=cwd,
            env=env,
            timeout=timeout,
            max_output=max_output,
            pty=pty,
        )

    async def spawn(
        self,
        command: CommandLine,
        *,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        pty: bool = False,
    ) -> AsyncProcess:
        """Starts a program as `command` does, and returns at once. It has no timeout unless given one."""
        spawn = Spawn.check(command=command, cwd=cwd, env=env, timeout=timeout, pty=pty)
        return AsyncProcess(self._caller, await self._caller.perform(spawn))

    async def process(self, process_id: str) -> AsyncProcess:
        """Returns the process with this id, whichever client has started it, or raises `NotFoundError`."""
        return AsyncProcess(self._caller, await self._caller.perform(GetProcess.check(process_id=process_id)))

    async def processes(self) -> list[AsyncProcess]:
        """Lists the commands and spawned processes that are running, oldest first."""
        return [AsyncProcess(self._caller, info) for info in await self._caller.perform(ListProcesses())]

    async def interrupt(self) -> bool:
        """Stops the running cell, and returns whether there was one."""
        return await self._caller.perform(sessions.Interrupt())

    async def restart(self) -> None:
        """Stops the running cell and replaces the kernel. Files stay, and seeds are applied again."""
        await self._caller.perform(state.Restart())

    async def undo(self, steps: int = 1) -> None:
        """Takes back the last `steps` cells: their variables, and their files unless there is a `working_directory`.

        Raises `UndoError`, and changes nothing, if there are not that many within `undo_depth`.
        """
        await self._caller.perform(state.Undo.check(steps=steps))

    async def checkpoint(self, name: str) -> CheckpointInfo:
        """Keeps the variables, files and added packages as they are now, under `name`.

        Raises `CheckpointError` if the name is taken, `StateError` if the variables cannot be saved, and `LimitError`
        if there are too many checkpoints.
        """
        return await self._caller.perform(state.Checkpoint.check(name=name))

    async def restore(self, name: str) -> None:
        """Goes back to the checkpoint `name`, which stays.

        Raises `CheckpointNotFoundError` if there is none, and `StateError` if that fails. Nothing changes then.
        """
        await self._caller.perform(state.Restore.check(name=name))

    async def checkpoints(self) -> list[CheckpointInfo]:
        """Lists the checkpoints, oldest first."""
        return await self._caller.perform(state.Checkpoints())

    async def drop_checkpoint(self, name: str) -> None:
        """Removes the checkpoint `name`. Raises `CheckpointNotFoundError` if there is none."""
        await self._caller.perform(state.DropCheckpoint.check(name=name))

    async def fork(self, new_session_id: str, *, at: str | None = None, reseed: bool = False) -> "AsyncSession":
        """Returns a new session with copies of this one's variables and files.

        Args:
            new_session_id: An id that no session has.
            at: The checkpoint to copy. The default is the session as it is now.
            reseed: Whether the copy draws other random numbers than this session will.

        Raises:
            SessionExistsError: The id is taken.
            CheckpointNotFoundError: There is no checkpoint `at`.
            StateError: The variables cannot be saved.
        """
        [fork] = await self.fork_many([check_session_id(new_session_id)], at=at, reseed=reseed)
        return fork

    async def fork_many(
        self, session_ids: Iterable[str], *, at: str | None = None, reseed: bool = False
    ) -> "list[AsyncSession]":
        """Returns a fork for each id, or raises as `fork` does and makes none."""
        fork = sessions.Fork.of(session_ids, at, reseed)
        await self._caller.perform(fork)
        return [AsyncSession(self._handle.owner.session(each)) for each in fork.session_ids]

    async def hibernate(self) -> list[str]:
        """Saves the session and ends its kernel. Its next call wakes it: with a `state_dir`, in any process.

        Returns notices that name what could not be saved, such as a generator. If something that can be saved was
        not, this raises `StateError`, and the session stays live.
        """
        return await self._caller.perform(sessions.Hibernate())

    async def install(self, packages: str | Collection[str]) -> None:
        """Adds `packages`, such as `"scipy>=1.12"`, to this session alone. Raises `PackageError` if that fails."""
        await self._caller.perform(state.Install.check(packages=packages))

    async def set_variable(self, name: str, value: object, *, language: str = "python") -> None:
        """Sets the variable `name` in `language` to a copy of `value`.

        Raises `VariableError` if the name is invalid, or if the value cannot be sent or does not fit in memory.
        """
        await self._caller.perform(state.SetVariable.check(name=name, value=value, language=language))

    async def get_variable(self, name: str, default: Any = _NO_DEFAULT, *, language: str = "python") -> Any:
        """Returns a copy of the variable `name` in `language`, or `default` if there is no such variable.

        Raises `VariableNotFoundError` if there is no default either, and `VariableError` for a value that cannot be
        read. From a sandbox, only data can be read.
        """
        try:
            return await self._caller.perform(state.GetVariable.check(name=name, language=language))
        except VariableNotFoundError:
            if default is _NO_DEFAULT:
                raise
            return default

    async def table(
        self, name: str, *, offset: int = 0, limit: int = 100, sort: str | None = None, descending: bool = False
    ) -> TablePage:
        """Returns up to `limit` rows from `offset` on, of a DataFrame, a Series or a SQL table. No cell is run.

        `sort` is one of the page's `columns`. Equal values keep their order, and missing ones come last.

        Raises:
            VariableNotFoundError: There is no such variable.
            VariableError: It is not a table, or has no such column.
            LimitError: The page would have more than 250,000 values or 16 MB.
        """
        request = state.Table.check(name=name, offset=offset, limit=limit, sort=sort, descending=descending)
        return await self._caller.perform(request)

    async def variables(self, *, language: str = "python") -> list[VariableInfo]:
        """Lists the variables in `language`, each with its type and a summary."""
        return await self._caller.perform(state.Variables.check(language=language))

    async def describe(self, max_chars: int = 4000) -> str:
        """Returns the variables and files as text for a prompt, in at most `max_chars` characters."""
        return await self._caller.perform(state.Describe.check(max_chars=max_chars))

    async def to_notebook(self) -> "NotebookNode":
        """Returns the cells so far with their outputs, as a notebook that `nbformat.write` or `json.dump` can save."""
        return await self._caller.perform(state.ToNotebook())

    async def script(
        self, *, variable: str | None = None, file: AnyPath | None = None, cell: int | None = None
    ) -> Script:
        """Returns a plain Python program that makes a `variable`, a `file`, or the output and charts of a `cell`.

        Any values that came from the host are written to the workspace, as the script's input files.
        Raises `NotFoundError` if no cell has made that.
        """
        path = None if file is None else file_operations.check_path(file)
        return await self._caller.perform(lineage.GetScript.check(variable=variable, file=path, cell=cell))

    async def verify(
        self,
        *,
        variable: str | None = None,
        file: AnyPath | None = None,
        cell: int | None = None,
        repeat_effects: bool = False,
    ) -> Verification:
        """Runs the script for a `variable`, a `file` or a `cell` in a clean sandbox, and compares the results.

        Raises as `script` does, and `RerunError` if a cell called a tool or the network, unless `repeat_effects`.
        """
        path = None if file is None else file_operations.check_path(file)
        verify = lineage.Verify.check(variable=variable, file=path, cell=cell, repeat_effects=repeat_effects)
        return await self._caller.perform(verify)

    async def stale(self) -> list[Stale]:
        """Lists the variables and files whose inputs have been replaced or redefined since they were made."""
        return await self._caller.perform(lineage.ListStale())

    async def rerun(
        self, edits: Mapping[int, str] | None = None, *, repeat_effects: bool = False
    ) -> list[ExecutionResult]:
        """Leaves the session as if its cells had run from the start on today's files. One `undo` takes that back.

        Returns the results of the cells that had to run.

        Args:
            edits: New code for some cells, by their numbers.
            repeat_effects: Whether a cell may run again that called a tool or the network, or wrote to a mount.

        Raises:
            RerunError: A cell failed, or needs `repeat_effects`. Nothing was changed.
            NotFoundError: An edit is for a cell that is not in effect.
        """
        given = dict(edits) if isinstance(edits, Mapping) else {} if edits is None else edits
        return await self._caller.perform(lineage.Rerun.check(edits=given, repeat_effects=repeat_effects))

    async def peek(self, code: str, language: str = "python") -> ExecutionResult:
        """Runs `code` in `language` on a copy of the session, which is then discarded, and returns its result."""
        return await self._caller.perform(lineage.Peek.check(code=code, language=language))

    async def write_file(self, path: AnyPath, content: AsyncContent) -> None:
        """Makes or replaces a file in one step, and creates the folders above it.

        Args:
            path: A path as a cell would give it, in a folder that cells may write.
            content: Bytes, or text to write as UTF-8. A `Path` names a file of the host's, which is sent in bounded
                memory, as is a stream that is open for reading bytes. In async code, so is an async stream.

        Raises:
            PathError: Cells may not write there.
            WorkspaceIsADirectoryError: A directory is there.
            LimitError: The file is too large.
        """
        await files.write(self._caller, path, content)

    async def read_file(self, path: AnyPath) -> bytes:
        """Returns the content of a file of up to 1 GB.

        Raises `WorkspaceFileNotFoundError` if there is none, and otherwise as `write_file` does.
        """
        return await self._caller.perform(file_operations.ReadFile.check(path=path))

    def stream_file(self, path: AnyPath) -> AsyncGenerator[bytes, None]:
        """Yields a file of any size in parts. If it changes meanwhile, this raises `WorkspaceError`."""
        return files.stream(self._caller, path)

    async def download_file(self, path: AnyPath, destination: Destination) -> int:
        """Copies a file of any size to a path of the host's or to a binary stream, and returns its size.

        It raises as `stream_file` does, and then leaves an earlier file at the destination as it was.
        """
        return await files.download(self._caller, path, destination)

    async def file_info(self, path: AnyPath) -> FileStatus:
        """Tells what is at a path. Raises `WorkspaceFileNotFoundError` if nothing is."""
        return await self._caller.perform(file_operations.GetFileInfo.check(path=path))

    async def delete_file(self, path: AnyPath, *, recursive: bool = False) -> None:
        """Deletes a file, a link or an empty directory, or with `recursive` a directory and all that is in it."""
        await self._caller.perform(file_operations.DeleteFile.check(path=path, recursive=recursive))

    async def move_file(self, path: AnyPath, new_path: AnyPath) -> None:
        """Moves a file or a directory, and creates the folders above `new_path`. A file that is there is replaced."""
        await self._caller.perform(file_operations.MoveFile.check(path=path, new_path=new_path))

    async def make_directory(self, path: AnyPath) -> None:
        """Makes a directory and those above it, unless it is there. A file there is a `WorkspaceFileExistsError`."""
        await self._caller.perform(file_operations.MakeDirectory.check(path=path))

    async def list_files(self) -> list[FileInfo]:
        """Lists the files in the workspace and its folders. Raises `LimitError` if there are too many."""
        return await self._caller.perform(file_operations.ListFiles())

    async def close(self) -> None:
        """Ends the kernel and removes a workspace that the engine made. With a `state_dir`, hibernates instead."""
        await self._caller.wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncSession({self.session_id!r})"
