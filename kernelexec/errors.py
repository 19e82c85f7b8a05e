"""Misuse and engine failures. A cell that fails is a result, never one of these."""

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "ClosedError",
    "KernelError",
    "KernelExecError",
    "KernelStartError",
    "LimitError",
    "MissingExtraError",
    "NotFoundError",
    "OptionError",
    "PackageError",
    "PathError",
    "ProcessError",
    "RerunError",
    "SandboxError",
    "SessionExistsError",
    "SessionInUseError",
    "SessionNotFoundError",
    "StateError",
    "UndoError",
    "UnsupportedError",
    "UnsupportedLanguageError",
    "VariableError",
    "VariableNotFoundError",
    "WorkspaceError",
    "WorkspaceFileExistsError",
    "WorkspaceFileNotFoundError",
    "WorkspaceIsADirectoryError",
]


class KernelExecError(Exception):
    """The base of every exception that kernelexec raises."""


class OptionError(KernelExecError, ValueError):
    """An option or argument is unknown or has a value that cannot be used."""


class UnsupportedError(KernelExecError):
    """This executor, kernel or machine cannot do what was asked."""


class UnsupportedLanguageError(UnsupportedError, ValueError):
    """The language is unknown, or its runtime is missing."""


class MissingExtraError(UnsupportedError, ImportError):
    """An optional package is not installed. The message has the command."""


class SandboxError(UnsupportedError):
    """This machine offers no sandbox. The message names the fix."""


class LimitError(KernelExecError):
    """Code, a file or a value is larger than its stated limit."""


class ClosedError(KernelExecError):
    """The executor, manager or session was closed."""


class NotFoundError(KernelExecError, LookupError):
    """There is no such file, variable, checkpoint, job, process or session. Jobs and processes are also forgotten."""


class SessionNotFoundError(ClosedError, NotFoundError):
    """There is no session with that id. It may have been deleted, or have expired."""


class VariableError(KernelExecError, ValueError):
    """A variable's name is invalid, or its value cannot cross between the host and the kernel."""


class VariableNotFoundError(VariableError, NotFoundError):
    """The session has no variable of that name."""


class WorkspaceError(KernelExecError):
    """A file in the workspace cannot be read or written."""


class PathError(WorkspaceError, ValueError):
    """A path leaves the folders that a cell may write, or does not name a regular file."""


class WorkspaceFileNotFoundError(WorkspaceError, NotFoundError, FileNotFoundError):
    """The workspace has no file at that path."""


class WorkspaceIsADirectoryError(PathError, IsADirectoryError):
    """The path names a directory, where a file is needed."""


class WorkspaceFileExistsError(WorkspaceError, FileExistsError):
    """A file is at the path where a directory was to be made."""


class ProcessError(KernelExecError):
    """A command could not be started, or a process cannot take what it was sent."""


class PackageError(KernelExecError):
    """A package cannot be fetched or installed."""


class UndoError(KernelExecError):
    """There are not that many cells to undo. Nothing was changed."""


class RerunError(KernelExecError):
    """Cells could not run again, or would have repeated something outside the session. Nothing was changed."""


class CheckpointError(KernelExecError):
    """A checkpoint's name is unknown, or is taken. Nothing was changed."""


class CheckpointNotFoundError(CheckpointError, NotFoundError):
    """The session has no checkpoint of that name."""


class StateError(KernelExecError):
    """A session cannot be saved, or its saved state cannot be opened. What was saved before is kept."""


class SessionInUseError(StateError):
    """Another process or executor has the session open."""


class SessionExistsError(KernelExecError, ValueError):
    """A fork needs an id that no session has."""


class KernelError(KernelExecError):
    """The kernel died, stopped answering or broke the protocol."""


class KernelStartError(KernelError):
    """The kernel could not be started. The message holds its own stderr."""


def executor_is_closed() -> ClosedError:
    return ClosedError("The executor or session manager is closed")
