"""A session as the sandbox backend of a deep agent."""

from kernelexec.adapters.conversations import AdapterSessions, Conversations
from kernelexec.adapters.graph_runs import is_in_graph, join_run, thread_of
from kernelexec.adapters.tool import SessionId, check_session_choice, chosen_session
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.blocking.sessions import Session
from kernelexec.api.executors import executor_from_env
from kernelexec.errors import LimitError, OptionError, PathError, ProcessError, WorkspaceError
from kernelexec.extras import requiring

with requiring("deepagents", "deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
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


class Sandbox(BaseSandbox):
    """A `backend` for `create_deep_agent`, whose shell and file tools work in a session for each conversation.

    Without an executor it uses `executor_from_env()`. `session_id` is an id, or a function that returns one at each
    call. Without it, each `thread_id` gets a new session, and so does each run that has no thread.
    """

    def __init__(self, executor: BaseCodeExecutor | None = None, *, session_id: SessionId = None) -> None:
        check_session_choice(session_id)
        self._executor = executor or executor_from_env()
        self._session_id = session_id or None
        self._sessions = AdapterSessions(self._executor, session_id if isinstance(session_id, str) else None)
        self._has_several = self._has_uploads = False
        self._conversations = Conversations.on(self._executor)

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
        session = self.session
        try:
            done = session.command(f"exec 2>&1; {command}", timeout=timeout or None)
        except (OptionError, ProcessError) as error:
            return ExecuteResponse(f"The command was not run. {error}", exit_code=1)
        ending = "The command was killed at its timeout." if done.timed_out else done.reason
        output = (done.stdout + done.stderr).decode(errors="replace")
        text = "\n".join(filter(None, [output, ending, *done.notices]))
        return ExecuteResponse(text, exit_code=done.exit_code, truncated=done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Writes files, each of which fails or succeeds alone."""
        session, responses = self.session, [FileUploadResponse(path) for path, _ in files]
        config = ensure_config()
        if not (thread_of(config) or is_in_graph(config)):
            self._has_uploads = True
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                session.write_file(_absolute(path), content)
            except (WorkspaceError, LimitError) as error:
                response.error = _error_code(error)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Reads files, each of which fails or succeeds alone."""
        session, responses = self.session, [FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = session.read_file(_absolute(response.path))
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
