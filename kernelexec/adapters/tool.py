"""The one tool that every adapter wraps."""

import asyncio
import json
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from kernelexec.api.base import BaseCodeExecutor, ManagedExecutor
from kernelexec.api.blocking.long_cells import LongCells
from kernelexec.api.context import CodeExecutorContext
from kernelexec.api.executors import executor_from_env
from kernelexec.api.keywords import RunKeywords
from kernelexec.api.long_cells import AsyncLongCells, StillRunning, Told
from kernelexec.errors import ClosedError, KernelExecError, OptionError, UnsupportedError, UnsupportedLanguageError
from kernelexec.kernel.languages import PYTHON, canonical
from kernelexec.models import ExecutionResult, Image
from kernelexec.models.presenting.providers import MAX_IMAGES, for_model
from kernelexec.models.presenting.text import MAX_CHARS, check_count, cut
from kernelexec.options import DefaultSeconds
from kernelexec.tool_definition import ACTIONS

_Outcome = dict[str, Any] | StillRunning | KernelExecError
SessionId = str | Callable[[], str] | None

_USUAL_MAX_TIMEOUT = 600

NEW_SESSION = "This is a new session: it has no variables or files from earlier turns."
ONE_CALL = "This call had a session of its own, so later calls will not have its variables or files."


@dataclass(frozen=True)
class ToolReply:
    """The text and images that a call gives the model."""

    text: str
    """What the model reads."""
    images: list[Image] = field(default_factory=list)
    """PNG or JPEG images, within every provider's limits."""
    result: ExecutionResult | None = None
    """The cell's result, or None if the call was refused and nothing ran, or if its cell is still running."""
    is_running: bool = False
    """Whether the cell is still running, which needs `answer_after`."""

    @property
    def is_error(self) -> bool:
        """Tells whether the call was refused, or its cell failed."""
        return not self.is_running and (self.result is None or self.result.status != "ok")

    def _with_note(self, note: str) -> "ToolReply":
        return replace(self, text=f"{self.text.rstrip()}\nNote: {note}") if note else self


@dataclass(frozen=True)
class _ModelRequest:
    code: str = ""
    language: str = PYTHON
    timeout: float | None = None
    action: str = "run"

    def within(self, options: RunKeywords) -> dict[str, Any]:
        """Returns the host's options, with the timeout that the model has asked for."""
        timeout, ceiling = self.timeout, options.get("timeout")
        if ceiling and isinstance(timeout, DefaultSeconds):
            timeout = min(float(timeout), ceiling)
        return {**options, "timeout": timeout} if timeout else dict(options)


def check_session_choice(session_id: object) -> None:
    if not (session_id is None or isinstance(session_id, str) or callable(session_id)):
        raise OptionError("Invalid session_id: it should be a string, or a function that returns one")


def chosen_session(session_id: str | Callable[[], str]) -> str:
    """Returns the session that an adapter's `session_id` names now."""
    if isinstance(session_id, str):
        return session_id
    chosen = session_id()
    if not isinstance(chosen, str) or not chosen:  # Falling back on a shared session would mix users.
        raise OptionError(
            f"The session_id function should return a string that is not empty, not {chosen!r:.50} (see CHANGELOG.md)"
        )
    return chosen


class CodeTool:
    """Offers `execute_code(language, code)` to any agent, as a callable with a name, a description and a JSON schema.

    Calls go to `session_id`, or to what that function returns at each call. Without one they go to the `conversation`
    that is given to `run`. A tool that is called with neither is one conversation, with a session of its own.
    Without an executor, `SANDBOX_ENV` picks one.

    With `max_timeout`, the model may ask for a timeout of up to that many seconds. Without it, the model may ask for
    up to ten minutes, unless the executor, the session or the call was given a timeout. With `answer_after`, a call
    whose cell takes longer is answered with the output so far, and the model can then wait for the cell or stop it.
    """

    def __init__(
        self,
        executor: BaseCodeExecutor | None = None,
        *,
        session_id: SessionId = None,
        languages: str | Iterable[str] | None = None,
        name: str = "execute_code",
        instructions: str = "",
        max_chars: int = MAX_CHARS,
        max_images: int = MAX_IMAGES,
        max_timeout: float | None = None,
        answer_after: float | None = None,
    ) -> None:
        if not isinstance(executor, BaseCodeExecutor | None):
            raise OptionError(f"Invalid executor: it should be a BaseCodeExecutor, not {type(executor).__name__}")
        check_session_choice(session_id)
        check_count("max_chars", max_chars, least=1)
        check_count("max_images", max_images, least=0)
        self.executor = executor or executor_from_env()
        self._asked_timeout = DefaultSeconds if max_timeout is None else float
        if max_timeout is None and isinstance(self.executor, ManagedExecutor) and not self.executor._has_own_timeout:
            max_timeout = min(_USUAL_MAX_TIMEOUT, self.executor._longest_timeout())
        times = {"max_timeout": max_timeout, "answer_after": answer_after}
        given: dict[str, Any] = {option: seconds for option, seconds in times.items() if seconds is not None}
        self.definition = self.executor.tool_definition(languages, name=name, instructions=instructions, **given)
        if answer_after and not isinstance(self.executor, ManagedExecutor):
            raise UnsupportedError(f"answer_after needs jobs, and {type(self.executor).__name__} has no session API")
        self._answer_after = answer_after
        self._told: Told = {}
        self.name = self.__name__ = name
        self.description = self.__doc__ = self.definition.description
        self._session_id = session_id
        self._own_session_id = uuid.uuid4().hex
        self._limits = {"max_chars": max_chars, "max_images": max_images}
        self._queues: MutableMapping[object, asyncio.Lock] = weakref.WeakValueDictionary()

    @property
    def parameters(self) -> dict[str, Any]:
        """Returns the JSON schema of a call's arguments."""
        return self.definition.parameters

    def __call__(self, language: str = PYTHON, code: str | None = None, **more: Any) -> str:
        """Runs code and returns the text for the model. `run` also gives the images."""
        return self._reply(self._execute({"language": language, "code": code, **more}, None, {}), max_images=0).text

    def run(self, arguments: object, conversation: str | None = None, **options: Unpack[RunKeywords]) -> ToolReply:
        """Serves a model's call, given as a mapping or as JSON. Whatever is wrong with it is told to the model.

        `options` are those of `execute`, and are the host's to give.
        """
        return self._reply(self._execute(arguments, conversation, options))

    async def arun(
        self, arguments: object, conversation: str | None = None, **options: Unpack[RunKeywords]
    ) -> ToolReply:
        """Runs a call from async code. A refused call gives a reply that says why, and raises nothing."""
        context = CodeExecutorContext(self.session_id_for(conversation))
        outcome: _Outcome
        # Frameworks start a turn's calls together, and an executor of a user's own may not keep them in order.
        async with self._queues.setdefault((asyncio.get_running_loop(), context.session_id), asyncio.Lock()):
            try:
                call = self._read(arguments)
                if self._answer_after:
                    session = self.executor.async_session(context.session_id)
                    cells = AsyncLongCells(session, self._answer_after, self._told)
                    outcome = await cells.serve(call.action, call.code, call.language, call.within(options))
                else:
                    outcome = await self.executor.aexecute(call.code, call.language, context, **call.within(options))
            except KernelExecError as error:
                outcome = error
            if isinstance(outcome, dict) and outcome.get("images"):
                return await asyncio.to_thread(self._reply, outcome)  # Decoding them would hold up the loop.
        return self._reply(outcome)

    def check(self, arguments: object) -> dict[str, Any]:
        """Returns a call's arguments, or raises a `KernelExecError` with a message for the model."""
        call = self._read(arguments)
        more = {"timeout": call.timeout} if call.timeout else {}
        return (
            {"code": call.code, "language": call.language, **more} if call.action == "run" else {"action": call.action}
        )

    def session_id_for(self, conversation: str | None = None) -> str:
        """Returns the session that a call from `conversation` would use now."""
        if self._session_id is not None:
            return chosen_session(self._session_id)
        if conversation == "":  # It would be the same for everybody who lacks one.
            raise OptionError("The conversation's id is empty. Give each conversation its own (see CHANGELOG.md)")
        return self._own_session_id if conversation is None else conversation

    def _execute(self, arguments: object, conversation: str | None, options: RunKeywords) -> _Outcome:
        context = CodeExecutorContext(self.session_id_for(conversation))
        try:
            call = self._read(arguments)
            if self._answer_after:
                cells = LongCells(self.executor.session(context.session_id), self._answer_after, self._told)
                return cells.serve(call.action, call.code, call.language, call.within(options))
            return self.executor.execute(call.code, call.language, context, **call.within(options))
        except KernelExecError as error:
            return error

    def _read(self, arguments: object) -> _ModelRequest:
        expected = 'The arguments should be a JSON object such as {"language": "python", "code": "print(1)"}'
        if isinstance(arguments, str | bytes):
            try:
                arguments = json.loads(arguments, strict=False)  # Models put raw line breaks in strings.
            except (ValueError, RecursionError) as error:
                raise OptionError(f"{expected}, but they are not valid JSON: {error}") from None
        action = (arguments.get("action") if self._answer_after and isinstance(arguments, Mapping) else None) or "run"
        if action not in ACTIONS:
            raise OptionError(f"The action should be one of {', '.join(ACTIONS)}")
        if not isinstance(arguments, Mapping) or (action == "run" and not isinstance(arguments.get("code"), str)):
            raise OptionError(f"{expected}, with the code as one string")
        if unknown := sorted(repr(name)[:50] for name in arguments if name not in self.parameters["properties"]):
            raise OptionError(f"{expected}, without {', '.join(unknown[:10])}")
        if action != "run":
            if arguments.get("code") or arguments.get("timeout"):
                raise OptionError(f'The action "{action}" takes no code or timeout. Nothing was done')
            return _ModelRequest(action=action)
        timeout, most = arguments.get("timeout"), self.definition.max_timeout or 0
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout <= most):
            raise OptionError(f"The timeout should be a number of seconds, above 0 and up to {most:g}")
        language, offered = canonical(arguments.get("language") or PYTHON), self.definition.languages
        if language not in offered:
            raise UnsupportedLanguageError(f"The language {language[:50]!r} is not available. Use {', '.join(offered)}")
        return _ModelRequest(arguments["code"], language, timeout and self._asked_timeout(timeout))

    def _without_images(self, reply: ToolReply) -> ToolReply:
        """Returns a reply for a model that cannot be sent its images. The text says that they are not attached."""
        if not (reply.images and reply.result):
            return reply
        return ToolReply(*for_model(reply.result, max_chars=self._limits["max_chars"], max_images=0), reply.result)

    def _reply(self, outcome: _Outcome, **limits: int) -> ToolReply:
        if isinstance(outcome, StillRunning):
            return ToolReply(cut(outcome.text, self._limits["max_chars"]), is_running=True)
        if isinstance(outcome, ClosedError):  # The host's mistake, which no model can mend.
            raise outcome
        if isinstance(outcome, KernelExecError):
            return ToolReply(f"Error: {outcome}"[: self._limits["max_chars"]])
        # An executor of a user's own may give no more than `output`, `errors` and an exit code.
        implied = {
            "status": "error" if outcome.get("exit_code") else "ok",
            "stderr": "" if outcome.get("error") else outcome.get("errors", ""),
        }
        result = ExecutionResult.from_dict(implied | outcome)
        return ToolReply(*for_model(result, **self._limits | limits), result)
