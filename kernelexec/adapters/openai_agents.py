"""The code tool for the OpenAI Agents SDK."""

from typing import Any, Unpack

from kernelexec.adapters.conversations import Conversations, Run, clues_from
from kernelexec.adapters.tool import NEW_SESSION, CodeTool
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.keywords import ToolKeywords
from kernelexec.extras import requiring

with requiring("openai-agents", "openai-agents"):
    from agents import FunctionTool, Model, OpenAIChatCompletionsModel, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext

__all__ = ["code_tool"]

_ADVICE = (
    "The OpenAI Agents SDK gives a tool no conversation id, so a run's session goes on only with its history, and "
    "only in this process. To keep state across turns, give code_tool a session_id."
)


def code_tool(executor: BaseCodeExecutor | None = None, **options: Unpack[ToolKeywords]) -> FunctionTool:
    """Returns a tool for `Agent(tools=[...])`. `options` are those of `CodeTool`.

    Without a `session_id`, each run gets a session, which a later run continues if its input has this one's calls.
    """
    tool = CodeTool(executor, **options)
    conversations = Conversations.on(tool.executor)

    def place(context: ToolContext[Any]) -> tuple[str | None, str]:
        """Returns a call's conversation, and what the model should know of its session."""
        if options.get("session_id") is not None:
            return None, ""
        conversations.advise(_ADVICE)
        items: list[Any] = context.turn_input
        earlier = [each.get("call_id") for each in items if isinstance(each, dict) and each.get("name") == tool.name]
        known = (clue for call_id in reversed(earlier) for clue in clues_from(call_id))
        # Each call has a context of its own, and all those of one run count their tokens in one object.
        session_id, is_new = conversations.join(Run.of(context.usage), known, clues_from(context.tool_call_id))
        return session_id, NEW_SESSION if is_new and earlier else ""

    async def execute(context: ToolContext[Any], arguments: str) -> str | list[ToolOutputText | ToolOutputImage]:
        conversation, note = place(context)
        reply = await tool.arun(arguments, conversation)
        if reply.images and _drops_images(context):
            reply = tool._without_images(reply)
        reply = reply._with_note(note)
        images = [ToolOutputImage(image_url=image.to_data_url()) for image in reply.images]
        return [ToolOutputText(text=reply.text), *images] if images else reply.text

    # Strict mode has no optional arguments.
    return FunctionTool(tool.name, tool.description, tool.parameters, execute, strict_json_schema=False)


def _drops_images(context: ToolContext[Any]) -> bool:
    """Tells whether the run uses Chat Completions, for which the SDK leaves a tool's images out without a word."""
    config = context.run_config
    model = (config and config.model) or getattr(context.agent, "model", None)
    if config and not isinstance(model, Model):
        model = config.model_provider.get_model(model)
    return isinstance(model, OpenAIChatCompletionsModel)
