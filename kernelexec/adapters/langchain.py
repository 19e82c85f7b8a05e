"""The code tool for LangChain and LangGraph."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Annotated, Any, Unpack

from kernelexec.adapters.conversations import Conversations, Run
from kernelexec.adapters.graph_runs import is_in_graph, join_run, thread_of
from kernelexec.adapters.tool import NEW_SESSION, ONE_CALL, CodeTool, ToolReply
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.keywords import ToolKeywords
from kernelexec.extras import requiring

with requiring("langchain", "langchain-core"):
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool

__all__ = ["code_tool"]

_ARRIVAL_SECONDS = 2
"""An earlier call is awaited for this long, since middleware may have answered it in the tool's place."""
_REMEMBERED_CALLS = 4096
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
    order, conversations = _CallOrder(tool.name), Conversations.on(tool.executor)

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
        with order.join(conversation, runtime) as earlier:
            if earlier:
                wait([call.arrived for call in earlier], _ARRIVAL_SECONDS)
                wait([call.ended for call in earlier if call.arrived.done()])
            return _answer(tool.run(arguments, conversation)._with_note(note), tool.name, call_id)

    async def aexecute(arguments: object, call_id: str | None, runtime: _Runtime, config: RunnableConfig) -> Any:
        alone = Run()
        conversation, note = place(config, alone)
        with order.join(conversation, runtime) as earlier:
            if earlier:
                await asyncio.wait([asyncio.wrap_future(call.arrived) for call in earlier], timeout=_ARRIVAL_SECONDS)
            if running := [asyncio.wrap_future(call.ended) for call in earlier if call.arrived.done()]:
                await asyncio.wait(running)
            return _answer((await tool.arun(arguments, conversation))._with_note(note), tool.name, call_id)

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


@dataclass
class _CallProgress:
    arrived: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)


class _CallOrder:
    """Runs a message's calls in order. LangGraph starts them in parallel, but a cell may need those before it."""

    def __init__(self, tool_name: str) -> None:
        self._tool_name = tool_name
        self._lock = threading.Lock()
        self._call = functools.lru_cache(_REMEMBERED_CALLS)(lambda *_: _CallProgress())

    @contextlib.contextmanager
    def join(self, conversation: str | None, runtime: Any) -> Iterator[list[_CallProgress]]:
        """Goes around a call, and gives the calls that should end before it starts."""
        message_id, call_ids = self._calls_up_to(runtime)
        with self._lock:
            *earlier, own = [self._call(conversation, message_id, call_id) for call_id in call_ids] or [_CallProgress()]
            if own.arrived.done():  # A retry, whose place is taken.
                own = _CallProgress()
            own.arrived.set_result(None)
        try:
            yield earlier
        finally:
            own.ended.set_result(None)

    def _calls_up_to(self, runtime: Any) -> tuple[str | None, list[str | None]]:
        state = getattr(runtime, "state", [])
        messages = state.get("messages", []) if isinstance(state, Mapping) else getattr(state, "messages", state)
        answered = set()
        for message in reversed(messages if isinstance(messages, list) else []):
            if isinstance(message, ToolMessage):
                answered.add(message.tool_call_id)
            elif isinstance(message, AIMessage):
                ids = [c["id"] for c in message.tool_calls if c["name"] == self._tool_name and c["id"] not in answered]
                return message.id, ids[: ids.index(runtime.tool_call_id) + 1] if runtime.tool_call_id in ids else []
        return None, []


def _answer(reply: ToolReply, name: str, call_id: str | None) -> ToolMessage | str | list[Any]:
    images = [{"type": "image", "base64": image.data, "mime_type": image.mime_type} for image in reply.images]
    content: str | list[Any] = [{"type": "text", "text": reply.text}, *images] if images else reply.text
    if call_id is None:
        return content
    return ToolMessage(content, tool_call_id=call_id, name=name, status="error" if reply.is_error else "success")
