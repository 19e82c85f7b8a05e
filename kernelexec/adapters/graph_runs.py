"""Which conversation a call from LangGraph belongs to. It imports no part of LangGraph, which may be missing."""

import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from kernelexec.adapters.conversations import Conversations, Run, clues_from

_ADVICE = (
    "A LangGraph run has no thread_id, so its session goes on only with its messages, and only in this process. "
    "To keep state across turns, give the run a thread_id, or the adapter a session_id."
)


def thread_of(config: Mapping[str, Any]) -> str | None:
    thread_id = config.get("configurable", {}).get("thread_id")
    return None if thread_id is None else str(thread_id) or None


def is_in_graph(config: Mapping[str, Any]) -> bool:
    return getattr(config.get("configurable", {}).get("__pregel_runtime"), "control", None) is not None


def join_run(conversations: Conversations, config: Mapping[str, Any]) -> tuple[str, bool]:
    """Returns the session of a graph's run that has no thread, and whether it lacks the work of earlier turns."""
    conversations.advise(_ADVICE)
    settings = config["configurable"]
    runtime, graph = settings["__pregel_runtime"], settings.get("checkpoint_ns", "").rpartition("|")[0]
    # Each invocation makes a writer, unless it streams into an outer graph's. A control may be given to many.
    run = Run.of(runtime.stream_writer, (runtime.control, graph))
    # A deep agent and its subagents work on the same files, and either may be the first to need them.
    family = runtime.control, re.sub(r"((^|\|)tools:[^|]*(\|\d+)?)+$", "", graph)
    of_agent, of_subagent = (*family, "agent"), (*family, "subagent")
    agent_has_begun = conversations.has_seen(of_agent)
    if settings.get("ls_agent_type") == "subagent":
        return conversations.join(run, new=[of_subagent], partner=of_agent if agent_has_begun else of_subagent)[
            0
        ], False
    messages = _messages(settings)
    earlier, latest = _clues_in(messages)
    partner = None if agent_has_begun else of_subagent
    session_id, is_new = conversations.join(run, reversed(earlier), [of_agent, *latest], partner)
    return session_id, is_new and any(each.type == "tool" for each in messages)


def _messages(settings: Mapping[str, Any]) -> list[Any]:
    try:
        messages = settings["__pregel_read"]("messages")
    except KeyError:  # The graph's state has none.
        return []
    return [each for each in messages if hasattr(each, "type")] if isinstance(messages, list) else []


def _clues_in(messages: Sequence[Any]) -> tuple[list[Hashable], list[Hashable]]:
    """Returns the clues of the model's earlier calls, and those of the calls that are being served.

    The first message's id would not do: a prompt that is one object for all users has one id, and a summary drops it.
    """
    earlier: list[Hashable] = []
    latest: list[Hashable] = []
    for before, message in itertools.pairwise(messages):
        if message.type in ("ai", "AIMessageChunk", "human"):
            earlier += latest
            latest = []
        for call in getattr(message, "tool_calls", ()):
            latest += clues_from(call["id"]) + clues_from(before.id, message.id, call["id"])
    return earlier, latest
