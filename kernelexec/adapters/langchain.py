"""The code tool for LangChain and LangGraph."""

import functools
from collections.abc import Hashable, Mapping
from typing import Annotated, Any, Unpack

from kernelexec.adapters.call_order import CallOrder
from kernelexec.adapters.conversations import Conversations, Run
from kernelexec.adapters.graph_runs import is_in_graph, join_run, thread_of
from kernelexec.adapters.tool import NEW_SESSION, ONE_CALL, CodeTool, ToolReply
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.keywords import ToolKeywords
from kernelexec.extras import requiring
from kernelexec.models.presenting.providers import caption

with requiring("langchain", "langchain-core"):
    from langchain_core.messages import AIMessage, HumanMessage, ToolCall, ToolMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool

__all__ = ["code_tool"]

_REMEMBERED_MESSAGES = 256
_CHAT_COMPLETIONS_ENDINGS = ("tool_calls", "stop", "length")
"""A tool is not told which API its model uses, but no other API gives these as a message's `finish_reason`."""
_ADVICE = (
    "The code tool was called outside a graph and with no thread_id, so each call has a session of its own. "
    'To keep state across calls, give the tool a session_id, or the call {"configurable": {"thread_id": ...}}.'
)

_Runtime = Annotated[Any, InjectedToolArg]
"""LangGraph gives its `ToolRuntime` to a parameter named `runtime`."""


def code_tool(executor: BaseCodeExecutor | None = None, **options: Unpack[ToolKeywords]) -> BaseTool:
    """Returns a tool for `create_agent` or `ToolNode`, with a session for each `thread_id`.

    A run without one gets a session that goes on with its messages. `options` are `CodeTool`'s.
    """
    tool = CodeTool(executor, **options)
    order, answers, conversations = CallOrder(), _Answers(tool), Conversations.on(tool.executor)

    def place(config: RunnableConfig, alone: Run) -> tuple[str | None, str]:
        """Returns a call's conversation, and what the model should know of its session."""
        if thread_of(config) or options.get("session_id") is not None:
            return thread_of(config), ""
        if is_in_graph(config):
            session_id, lacks_work = join_run(conversations, config)
            return session_id, NEW_SESSION if lacks_work else ""
        conversations.advise(_ADVICE)
        return conversations.join(alone)[0], ONE_CALL

    def execute(arguments: object, call_id: str | None, runtime: _Runtime, config: RunnableConfig) -> Any:
        alone = Run()
        conversation, note = place(config, alone)
        with order.turn(*_position(tool.name, conversation, runtime)):
            return answers.make(tool.run(arguments, conversation), note, conversation, call_id, runtime)

    async def aexecute(arguments: object, call_id: str | None, runtime: _Runtime, config: RunnableConfig) -> Any:
        alone = Run()
        conversation, note = place(config, alone)
        async with order.aturn(*_position(tool.name, conversation, runtime)):
            return answers.make(await tool.arun(arguments, conversation), note, conversation, call_id, runtime)

    return _LangChainTool(
        name=tool.name, description=tool.description, args_schema=tool.parameters, func=execute, coroutine=aexecute
    )


class _LangChainTool(StructuredTool):
    def _parse_input(self, tool_input: str | dict[str, Any], tool_call_id: str | None) -> dict[str, Any]:
        """Keeps the model's arguments in one piece: as keywords, `config` or `self` would clash with LangChain's."""
        runtime = None
        if isinstance(tool_input, dict) and hasattr(tool_input.get("runtime"), "tool_call_id"):
            tool_input = dict(tool_input)
            runtime = tool_input.pop("runtime")
        return {"arguments": tool_input, "call_id": tool_call_id, "runtime": runtime}


class _Answers:
    """Puts a reply's images where the model's API takes them.

    In Chat Completions that is a user's message, which has to follow the answers to all the calls of one message. So
    the last of those calls sends the images of all, and if it is another tool's, they stay behind.
    """

    def __init__(self, tool: CodeTool) -> None:
        self._tool = tool
        self._held = functools.lru_cache(_REMEMBERED_MESSAGES)(lambda *_: dict[str | None, list[Any]]())

    def make(self, reply: ToolReply, note: str, conversation: str | None, call_id: str | None, runtime: Any) -> Any:
        message, calls = _open_calls(runtime)
        if not str(message.response_metadata.get("finish_reason")).startswith(_CHAT_COMPLETIONS_ENDINGS):
            return self._answer(reply._with_note(note), call_id, _image_blocks(reply))
        if not calls or calls[-1]["name"] != self._tool.name or message.invalid_tool_calls:
            return self._answer(self._tool._without_images(reply)._with_note(note), call_id, [])
        answer = self._answer(reply._with_note(note), call_id, [])
        held = self._held(self._tool.session_id_for(conversation), message.id)
        if reply.images:
            held[call_id] = [{"type": "text", "text": caption(call_id)}, *_image_blocks(reply)]
        if call_id != calls[-1]["id"] or not held:
            return answer
        from langgraph.types import Command  # Only LangGraph gives a runtime, so it is installed.

        messages = [answer, HumanMessage([block for call in calls for block in held.pop(call["id"], ())])]
        return Command(update=messages if isinstance(runtime.state, list) else {"messages": messages})

    def _answer(self, reply: ToolReply, call_id: str | None, images: list[Any]) -> ToolMessage | str | list[Any]:
        content: str | list[Any] = [{"type": "text", "text": reply.text}, *images] if images else reply.text
        if call_id is None:
            return content
        # Anthropic refuses an error that has an image. The text tells of the failure anyway.
        status = "error" if reply.is_error and not images else "success"
        return ToolMessage(content, tool_call_id=call_id, name=self._tool.name, status=status)


def _image_blocks(reply: ToolReply) -> list[Any]:
    return [{"type": "image", "base64": image.data, "mime_type": image.mime_type} for image in reply.images]


def _position(tool_name: str, conversation: str | None, runtime: Any) -> tuple[Hashable, list[str | None]]:
    """Returns a call's message, and the ids of its calls to this tool up to that one."""
    message, calls = _open_calls(runtime)
    ids = [call["id"] for call in calls if call["name"] == tool_name]
    own_id = getattr(runtime, "tool_call_id", None)
    return (conversation, message.id), ids[: ids.index(own_id) + 1] if own_id in ids else []


def _open_calls(runtime: Any) -> tuple[AIMessage, list[ToolCall]]:
    """Returns the model's latest message, which is empty outside a graph, and its calls that have no answer yet."""
    state = getattr(runtime, "state", [])
    messages = state.get("messages", []) if isinstance(state, Mapping) else getattr(state, "messages", state)
    answered = set()
    for message in reversed(messages if isinstance(messages, list) else []):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            return message, [call for call in message.tool_calls if call["id"] not in answered]
    return AIMessage(""), []
