"""AG2: a tool that returns text and images, and an environment for its own `SandboxCodeTool`."""

from collections.abc import Hashable, Iterable
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Self, Unpack, cast, get_args

from kernelexec.adapters.call_order import CallOrder
from kernelexec.adapters.conversations import Conversations, Run
from kernelexec.adapters.tool import ONE_CALL, CodeTool, SessionId
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.executors import executor_from_env
from kernelexec.api.keywords import ToolKeywords
from kernelexec.errors import UnsupportedLanguageError
from kernelexec.extras import requiring
from kernelexec.models.presenting.providers import caption
from kernelexec.models.presenting.text import MAX_CHARS

with requiring("ag2", "ag2"):
    from ag2 import Context
    from ag2.config.input_acceptance import accepts_input
    from ag2.context import ConversationContext
    from ag2.events import ImageInput, ToolCallEvent, ToolCallsEvent, ToolResult, ToolResultEvent
    from ag2.middleware import BaseMiddleware
    from ag2.tools.code import CodeLanguage, CodeRunResult
    from ag2.tools.final import FunctionTool
    from ag2.utils import MODEL_CONFIG_CONTEXT_DEPENDENCY_KEY, build_model

__all__ = ["CodeEnvironment", "code_tool"]

_AG2_LANGUAGES = get_args(CodeLanguage)
_ADVICE = (
    "CodeEnvironment.run was given no context. To keep state across such calls, give the environment a session_id."
)


def code_tool(executor: BaseCodeExecutor | None = None, **options: Unpack[ToolKeywords]) -> FunctionTool:
    """Returns a tool for `Agent(tools=[...])` that shows the model text and charts.

    `options` are those of `CodeTool`.
    """
    return _Ag2Tool(CodeTool(executor, **options))


class _Ag2Tool(FunctionTool):
    """Takes a call's arguments unparsed, so that a mistake earns the model advice and not the host's traceback."""

    def __init__(self, tool: CodeTool) -> None:
        order = CallOrder()

        async def execute_code(event: ToolCallEvent, context: Context) -> ToolResult:
            async with order.aturn(*await _position(context, event.id)):
                reply = await tool.arun(event.arguments, _conversation(context))
            images = [ImageInput(data=each.to_bytes(), media_type=cast(Any, each.mime_type)) for each in reply.images]
            config = context.dependencies.get(MODEL_CONFIG_CONTEXT_DEPENDENCY_KEY)
            if all(accepts_input(config, "tool", image) for image in images):
                return ToolResult(reply.text, *images)
            if all(accepts_input(config, "user", image) for image in images):
                context.enqueue(caption(event.id), *images)  # AG2 sends this after the answers to all the calls.
                return ToolResult(reply.text)
            return ToolResult(tool._without_images(reply).text)

        # AG2 deep-copies its tools, and copies of a closure still share the executor.
        self._execute = execute_code
        model = build_model(execute_code, serialize_result=False)
        super().__init__(model, name=tool.name, description=tool.description, schema=tool.parameters)

    def register(
        self, stack: ExitStack | AsyncExitStack, context: Context, *, middleware: Iterable[BaseMiddleware] = ()
    ) -> None:
        calls = context.stream.where(ToolCallEvent.name == self.name)  # type: ignore[arg-type]
        stack.enter_context(calls.sub_scope(_keep_sendable))
        super().register(stack, context, middleware=middleware)

    async def __call__(self, event: ToolCallEvent, context: Context) -> ToolResultEvent:
        return ToolResultEvent.from_call(event, await self._execute(event, context))


class CodeEnvironment:
    """Runs the code of AG2's `SandboxCodeTool`. Its results are text only: `code_tool` also returns charts.

    `languages` defaults to those of the executor's that AG2 can ask for.
    """

    def __init__(
        self,
        executor: BaseCodeExecutor | None = None,
        languages: str | Iterable[str] | None = None,
        *,
        session_id: SessionId = None,
        max_chars: int = MAX_CHARS,
    ) -> None:
        executor = executor_from_env() if executor is None else executor
        if languages is None and isinstance(executor, BaseCodeExecutor):
            languages = [name for name in _AG2_LANGUAGES if executor.is_supported_language(name)]
        self._tool = CodeTool(executor, languages=languages, session_id=session_id, max_chars=max_chars, max_images=0)
        self.executor = self._tool.executor
        self._order = CallOrder()
        self._conversations = Conversations.on(self.executor) if session_id is None else None
        for name in self.supported_languages:
            if name not in _AG2_LANGUAGES:
                raise UnsupportedLanguageError(
                    f"SandboxCodeTool cannot ask for {name!r}, only for {', '.join(_AG2_LANGUAGES)}. Use code_tool()"
                )

    @property
    def supported_languages(self) -> tuple[CodeLanguage, ...]:
        """Returns the executor's languages that AG2 knows."""
        return cast(tuple[CodeLanguage, ...], self._tool.definition.languages)

    async def run(
        self, code: str, language: CodeLanguage, *, context: ConversationContext | None = None
    ) -> CodeRunResult:
        """Runs code in the session of `context`'s conversation, and returns its text and exit code.

        With no `context` and no `session_id`, the call has a session of its own.
        """
        conversation, note, alone = None, "", Run()
        if context is not None:
            conversation = _conversation(context)
        elif self._conversations:
            self._conversations.advise(_ADVICE)
            conversation, note = self._conversations.join(alone)[0], ONE_CALL
        position = await _position(context, context.tool_call_id) if context is not None else (None, [])
        async with self._order.aturn(*position):
            reply = (await self._tool.arun({"code": code, "language": language}, conversation))._with_note(note)
        exit_code = reply.result.exit_code if reply.result else 0
        return CodeRunResult(reply.text, exit_code or int(reply.is_error))

    def __deepcopy__(self, memo: object) -> Self:
        """Returns this same object. AG2 deep-copies its tools, and the copies should share the executor."""
        return self


def _conversation(context: ConversationContext) -> str:
    return f"ag2-{context.stream.id}"


async def _position(context: ConversationContext, call_id: str | None) -> tuple[Hashable, list[str]]:
    """Returns a call's message, and the ids of its calls to the same tool up to that one."""
    messages = [event for event in await context.stream.history.get_events() if isinstance(event, ToolCallsEvent)]
    names = {call.id: call.name for message in messages[-1:] for call in message.calls}
    ids = [each for each, name in names.items() if name == names.get(call_id or "")]
    return (context.stream.id, len(messages)), ids[: ids.index(call_id) + 1] if call_id in ids else []


async def _keep_sendable(event: ToolCallEvent) -> None:
    """Repairs a call's invalid JSON, which would end the run when AG2 parses it again to send the history."""
    try:
        is_object = isinstance(event.serialized_arguments, dict)
    except (ValueError, RecursionError):
        is_object = False
    if not is_object:
        event.serialized_arguments = {"unparsed": event.arguments}
