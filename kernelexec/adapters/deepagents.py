"""A session as the sandbox backend of a deep agent."""

import contextlib
import contextvars
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from kernelexec.adapters.conversations import AdapterSessions, Conversations
from kernelexec.adapters.graph_runs import is_in_graph, join_run, thread_of
from kernelexec.adapters.tool import SessionId, check_session_choice, chosen_session
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.blocking.sessions import Session
from kernelexec.api.executors import executor_from_env
from kernelexec.errors import LimitError, OptionError, PathError, ProcessError, WorkspaceError
from kernelexec.extras import requiring
from kernelexec.operations.processes import MAX_ARGUMENT_BYTES

with requiring("deepagents", "deepagents"):
    from deepagents.backends.protocol import BackendProtocol, ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox
    from langchain_core.runnables import ensure_config

__all__ = ["Sandbox"]

_WAYS = "Use session_for(thread_id) for each one's files, or give the Sandbox a session_id."

_ERROR_CODES: dict[type[BaseException], str] = {
    FileNotFoundError: "file_not_found",
    IsADirectoryError: "is_directory",
    PermissionError: "permission_denied",
    PathError: "invalid_path",
}
# deepagents keeps long results, old messages and pictures in these folders, and a sandbox's root is read-only.
_OWN_FOLDERS = ("/large_tool_results", "/conversation_history", "/blobs")
_FIND_PLACES = 'ls -- "$1" > /dev/null 2>&1 || printf "%s\\0%s" "$HOME" "$PWD"'

_is_in_file_tool = contextvars.ContextVar("is_in_file_tool", default=False)


def _file_tool(method: Callable[..., Any], parameter: str) -> Callable[..., Any]:
    """Returns one of `BaseSandbox`'s file tools, which run commands and parse their output. `parameter` is its path."""

    @functools.wraps(method)
    def tool(self: "Sandbox", *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(method).bind(self, *args, **kwargs)
        if path := call.arguments.get(parameter):
            call.arguments[parameter] = self._located(path)
        context = contextvars.copy_context()
        context.run(_is_in_file_tool.set, True)
        return context.run(method, *call.args, **call.kwargs)

    return tool


class Sandbox(BaseSandbox):
    """A `backend` for `create_deep_agent`, whose shell and file tools work in a session for each conversation.

    Without an executor it uses `executor_from_env()`. `session_id` is an id, or a function that returns one at each
    call. Without it, each `thread_id` gets a new session, and so does each run that has no thread.
    """

    ls, glob, grep = (_file_tool(each, "path") for each in (BaseSandbox.ls, BaseSandbox.glob, BaseSandbox.grep))
    read, write = (_file_tool(each, "file_path") for each in (BaseSandbox.read, BaseSandbox.write))
    edit, delete = (_file_tool(each, "file_path") for each in (BaseSandbox.edit, BaseSandbox.delete))
    # Unlike those of `BaseSandbox`, these call the tools above.
    als, aglob, agrep = BackendProtocol.als, BackendProtocol.aglob, BackendProtocol.agrep
    aread, awrite, aedit = BackendProtocol.aread, BackendProtocol.awrite, BackendProtocol.aedit

    def __init__(self, executor: BaseCodeExecutor | None = None, *, session_id: SessionId = None) -> None:
        check_session_choice(session_id)
        self._executor = executor or executor_from_env()
        self._session_id = session_id or None
        self._sessions = AdapterSessions(self._executor, session_id if isinstance(session_id, str) else None)
        self._has_several = self._has_uploads = False
        self._conversations = Conversations.on(self._executor)
        self._unread_notices: dict[str, list[str]] = {}

    @property
    def session(self) -> Session:
        """Returns the session of the run that is calling, or outside a run that of the only conversation.

        Raises `OptionError` outside a run once there are several.
        """
        if callable(self._session_id):
            return self._executor.session(chosen_session(self._session_id))
        if self._session_id:
            return self._sessions.first
        config = ensure_config()
        if thread_id := thread_of(config):
            return self.session_for(thread_id)
        if is_in_graph(config):
            return self._of_conversation(join_run(self._conversations, config)[0])
        if self._has_several:
            raise OptionError(f"This Sandbox serves several conversations. {_WAYS} See CHANGELOG.md.")
        return self._sessions.first

    def session_for(self, thread_id: str) -> Session:
        """Returns the session that runs with this `thread_id` work in."""
        if self._session_id is not None:
            return self.session
        # Agents that each have a checkpointer and a Sandbox may well use the same thread ids.
        return self._of_conversation(f"{self.id}-{thread_id}")

    @property
    def id(self) -> str:
        """Returns the `session_id` if that is a string, and otherwise the id of the first conversation's session."""
        return self._sessions.first.session_id

    def _of_conversation(self, conversation: str) -> Session:
        session = self._sessions.of(conversation)
        if session is not self._sessions.first:
            if self._has_uploads:
                refusal = "This Sandbox's uploads went to its first conversation, so it serves no other."
                self._conversations.advise(f"{refusal} {_WAYS}")  # The agent shows the error only to the model.
                raise OptionError(f"{refusal} {_WAYS} See CHANGELOG.md.")
            self._has_several = True
        return session

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Runs a shell command, for at most `timeout` seconds or else the session's timeout."""
        session, script, stdin = self.session, f"exec 2>&1; {command}", None
        if len(script.encode(errors="replace")) > MAX_ARGUMENT_BYTES and "\0" not in script:
            script, stdin = 'eval "$(cat)"', script.encode(errors="replace")
        try:
            done = session.command(script, stdin=stdin, timeout=timeout or None)
        except (OptionError, ProcessError, LimitError) as error:
            return ExecuteResponse(f"The command was not run. {error}", exit_code=1)
        ending = "The command was killed at its timeout." if done.timed_out else done.reason
        output = (done.stdout + done.stderr).decode(errors="replace")
        self._keep_notices(session, done.notices)
        notices = [] if _is_in_file_tool.get() else self._unread_notices.pop(session.session_id, [])
        text = "\n".join(filter(None, [output, ending, *notices]))
        return ExecuteResponse(text, exit_code=done.exit_code, truncated=done.truncated)

    def _keep_notices(self, session: Session, notices: list[str]) -> None:
        """Keeps notices for the model's next command, since they would break the output of any other."""
        if notices:
            self._unread_notices.setdefault(session.session_id, []).extend(notices)

    def _edit_via_upload(self, *args: Any, **kwargs: Any) -> Any:
        return self._edit_inline(*args, **kwargs)  # The upload would go to /tmp, which not every sandbox has.

    def _located(self, path: str) -> str:
        """Returns where a path is in the session, which differs only in deepagents' own folders."""
        folder = next((each for each in _OWN_FOLDERS if f"{path}/".startswith(f"{each}/")), None)
        if folder is None:
            return path
        session = self.session
        with contextlib.suppress(ProcessError, LimitError):  # The tool itself meets the same trouble, and reports it.
            done = session.command(["sh", "-c", _FIND_PLACES, "sh", folder])
            self._keep_notices(session, done.notices)
            # There is none if the folder is a mount. Without a sandbox, the home folder is the host's, and is refused.
            for place in filter(None, os.fsdecode(done.stdout).split("\0")):
                with contextlib.suppress(WorkspaceError):
                    session.make_directory(f"{place}/.deepagents{folder}")
                    return f"{place}/.deepagents{path}"
        return path

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Writes files, each of which fails or succeeds alone."""
        session, responses = self.session, [FileUploadResponse(path) for path, _ in files]
        config = ensure_config()
        if not (thread_of(config) or is_in_graph(config)):
            self._has_uploads = True
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                session.write_file(self._located(_absolute(path)), content)
            except (WorkspaceError, LimitError) as error:
                response.error = _error_code(error)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Reads files, each of which fails or succeeds alone."""
        session, responses = self.session, [FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = session.read_file(self._located(_absolute(response.path)))
            except (WorkspaceError, LimitError) as error:
                response.error = _error_code(error)
        return responses


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise PathError("deepagents' backends take only absolute paths.")
    return path


def _error_code(error: Exception) -> str:
    causes = (error, error.__cause__)
    return next((code for kind, code in _ERROR_CODES.items() if any(isinstance(e, kind) for e in causes)), str(error))
