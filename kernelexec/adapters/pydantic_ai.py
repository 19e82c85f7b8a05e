"""The code tool for pydantic-ai."""

from typing import Any, Unpack, cast

from kernelexec.adapters.conversations import Conversations, Run
from kernelexec.adapters.tool import CodeTool
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.keywords import ToolKeywords
from kernelexec.errors import KernelExecError
from kernelexec.extras import requiring

with requiring("pydantic-ai", "pydantic-ai-slim"):
    from pydantic_ai import BinaryContent, RunContext, Tool
    from pydantic_ai.exceptions import ToolFailed

__all__ = ["code_tool"]


def code_tool(executor: BaseCodeExecutor | None = None, **options: Unpack[ToolKeywords]) -> Tool[Any]:
    """Returns a tool for `Agent(tools=[...])`, with a session for each conversation id.

    `options` are those of `CodeTool`.
    """
    tool = CodeTool(executor, **options)
    conversations = Conversations.on(tool.executor)

    async def execute(context: RunContext[Any], /, **arguments: object) -> str | list[str | BinaryContent]:
        conversation = context.conversation_id or conversations.join(Run.of(context.usage))[0]
        reply = await tool.arun(arguments, conversation)
        if reply.images:  # A failure cannot carry images, so here only the text tells of one.
            return [reply.text, *(BinaryContent(each.to_bytes(), media_type=each.mime_type) for each in reply.images)]
        if reply.is_error:
            raise ToolFailed(reply.text)
        return reply.text

    wrapped = Tool.from_schema(execute, tool.name, tool.description, tool.parameters, takes_ctx=True, sequential=True)
    wrapped.function_schema.validator = cast(Any, _Validator(tool))
    return wrapped


class _Validator:
    """Reports bad arguments as failures. The stock one asks for retries, and too many of those end the run."""

    def __init__(self, tool: CodeTool) -> None:
        self._tool = tool

    def validate_python(self, arguments: object, **_: object) -> dict[str, Any]:
        try:
            return self._tool.check(arguments)
        except KernelExecError as error:
            raise ToolFailed(f"Error: {error}") from None

    validate_json = validate_python
