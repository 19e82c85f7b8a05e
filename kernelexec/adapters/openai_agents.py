"""The code tool for the OpenAI Agents SDK."""

from typing import Any

from kernelexec.adapters.tool import CodeTool
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.extras import requiring

with requiring("openai-agents", "openai-agents"):
    from agents import FunctionTool, ToolOutputImage, ToolOutputText

__all__ = ["code_tool"]


def code_tool(executor: BaseCodeExecutor | None = None, **options: Any) -> FunctionTool:
    """Returns a tool for `Agent(tools=[...])`. `options` are those of `CodeTool`.

    The SDK tells a tool nothing of the conversation, so this one is a single session unless given a `session_id`.
    """
    tool = CodeTool(executor, **options)

    async def execute(_context: object, arguments: str) -> str | list[ToolOutputText | ToolOutputImage]:
        reply = await tool.arun(arguments)
        images = [ToolOutputImage(image_url=image.to_data_url()) for image in reply.images]
        return [ToolOutputText(text=reply.text), *images] if images else reply.text

    # Strict mode has no optional arguments.
    return FunctionTool(tool.name, tool.description, tool.parameters, execute, strict_json_schema=False)
