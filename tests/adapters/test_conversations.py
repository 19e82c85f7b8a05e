"""Conversations that the builder has not named share nothing, keep their own work, and do not pile up."""

import asyncio
import json
import uuid

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.runtime import RunControl
from langsmith import tracing_context
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from kernelexec import BuiltInCodeExecutor, CodeTool, OptionError
from kernelexec.adapters import ag2, conversations, langchain, openai_agents
from kernelexec.adapters.deepagents import Sandbox
from kernelexec.adapters.pydantic_ai import code_tool as pydantic_tool
from support import wait_until

pytestmark = pytest.mark.slow

COUNT = "n = globals().get('n', 0) + 1; print(n)"
"""This prints how often it has run in its session."""


@pytest.fixture(autouse=True)
def offline():
    agents.set_tracing_disabled(True)
    with tracing_context(enabled=False):
        yield


class Obedient(BaseChatModel):
    """Makes the calls that the user's message lists, with ids that count, and then repeats the last reply."""

    message_id: str | None = None

    @property
    def _llm_type(self):
        return "obedient"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        start = max(index for index, each in enumerate(messages) if each.type == "human")
        steps, done = json.loads(messages[start].text), sum(each.type == "ai" for each in messages[start:])
        message = AIMessage(messages[-1].text)
        if done < len(steps):
            calls = [{"name": name, "args": args, "id": f"c{done}{n}"} for n, (name, args) in enumerate(steps[done])]
            message = AIMessage("", tool_calls=calls, id=self.message_id)
        return ChatResult(generations=[ChatGeneration(message=message)])


def ask(*steps, **fields):
    return HumanMessage(json.dumps(steps), **fields)


def answer(state):
    return state["messages"][-1].text.split()[0]


CELL = ["execute_code", {"code": COUNT}]


@pytest.mark.parametrize("is_async", [False, True])
def test_langchain_follows_a_history_and_never_a_shared_beginning(sandboxed, is_async, caplog):
    def run(*messages):
        agent = create_agent(Obedient(), [langchain.code_tool(sandboxed)])
        config = {"configurable": {"thread_id": ""}}
        state = {"messages": list(messages)}
        return asyncio.run(agent.ainvoke(state, config)) if is_async else agent.invoke(state, config)

    call = {"name": "execute_code", "args": {"code": "1"}, "id": uuid.uuid4().hex}
    example = [ask(), AIMessage("", tool_calls=[call]), ToolMessage("1", tool_call_id=call["id"]), AIMessage("1")]
    shared = [SystemMessage("Count."), *example, ask([CELL, CELL], [CELL], id="1")]
    alice, bob = run(*shared), run(*shared)
    assert (answer(alice), answer(bob)) == ("3", "3")
    assert answer(run(*alice["messages"], ask([CELL], [CELL]))) == "5"
    assert answer(run(*bob["messages"], ask([CELL]))) == "4"
    assert caplog.text.count("session_id") <= 1
    copied = run(*alice["messages"], ask([CELL]))
    assert answer(copied) == "1" and "new session" in copied["messages"][-1].text


def test_langchain_keeps_apart_conversations_whose_every_id_is_the_same(sandboxed):
    agent = create_agent(Obedient(message_id=uuid.uuid4().hex), [langchain.code_tool(sandboxed)])
    control = RunControl()
    alice, bob = (agent.invoke({"messages": [ask([CELL], id="1")]}, control=control) for _ in range(2))
    assert (answer(alice), answer(bob)) == ("1", "1")
    again = create_agent(Obedient(), [langchain.code_tool(sandboxed)])
    assert (
        "1\nNote: This is a new session"
        in again.invoke({"messages": [*bob["messages"], ask([CELL])]})["messages"][-1].text
    )


def test_langchain_keeps_a_session_when_the_first_messages_are_dropped(sandboxed):
    @before_model
    def forget(state, runtime):
        if len(state["messages"]) == 3 and state["messages"][0].id == "first":
            return {"messages": [RemoveMessage("__remove_all__"), ask([CELL])]}
        return None

    agent = create_agent(Obedient(), [langchain.code_tool(sandboxed)], middleware=[forget])
    assert answer(agent.invoke({"messages": [ask([CELL], id="first")]})) == "2"


def test_a_call_that_nothing_identifies_stands_alone_and_the_builder_is_told(caplog):
    with BuiltInCodeExecutor() as executor:
        tool, environment = langchain.code_tool(executor), ag2.CodeEnvironment(executor)
        for _ in range(2):
            assert tool.invoke({"code": COUNT}).startswith("1\nNote: This call had a session of its own")
            assert asyncio.run(environment.run(COUNT, "python")).output.startswith("1\nNote:")
        assert caplog.text.count("session_id") == 2
        wait_until(lambda: len(executor.manager.sessions()) == 1)
        named = langchain.code_tool(executor, session_id="named")
        assert [named.invoke({"code": COUNT}) for _ in range(2)] == ["1", "2"]


def test_only_the_latest_ended_runs_keep_their_sessions(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_KEPT_SESSIONS", 2)
    monkeypatch.setattr(conversations, "RUN_SILENCE_SECONDS", 0)
    with BuiltInCodeExecutor() as executor:
        agent, states = create_agent(Obedient(), [langchain.code_tool(executor)]), []
        for _ in range(5):
            states.append(agent.invoke({"messages": [ask([CELL])]}))
        wait_until(lambda: len(executor.manager.sessions()) == 2)
        assert answer(agent.invoke({"messages": [*states[-1]["messages"], ask([CELL])]})) == "2"
        assert "new session" in agent.invoke({"messages": [*states[0]["messages"], ask([CELL])]})["messages"][-1].text


SHELL = ["execute", {"command": "echo >> /workspace/n; wc -l < /workspace/n"}]
DELEGATE = ["task", {"description": json.dumps([[SHELL]]), "subagent_type": "general-purpose"}]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("steps", [([SHELL], [DELEGATE], [SHELL]), ([DELEGATE], [DELEGATE], [SHELL])])
def test_a_deep_agent_shares_files_with_its_subagents_alone(sandboxed, steps, is_async):
    def run(*messages, **settings):
        arguments = {"messages": list(messages)}, {"configurable": settings}
        return asyncio.run(agent.ainvoke(*arguments)) if is_async else agent.invoke(*arguments)

    agent = create_deep_agent(Obedient(), backend=Sandbox(sandboxed))
    alice, bob = run(ask(*steps)), run(ask(*steps))
    assert [answer(alice), answer(bob), answer(run(*bob["messages"], ask([SHELL])))] == ["3", "3", "4"]
    assert [answer(run(ask(*steps), thread_id=thread)) for thread in "aba"] == ["3", "3", "6"]


def test_the_host_reaches_a_deep_agents_files_only_where_it_is_clear_whose(sandboxed, caplog):
    def run(backend, thread):
        agent = create_deep_agent(Obedient(), backend=backend)
        return answer(agent.invoke({"messages": [ask([SHELL])]}, {"configurable": {"thread_id": thread}}))

    one, many = Sandbox(sandboxed), Sandbox(sandboxed)
    one.upload_files([("/workspace/n", b"\n\n")])
    assert run(one, "a") == "3" and one.session.read_file("n") == b"\n\n\n"
    assert run(one, "b") == "Error:" and "session_for" in caplog.text
    many.session_for("b").write_file("n", "\n")
    assert (run(many, "a"), run(many, "b")) == ("1", "2")
    with pytest.raises(OptionError, match="several conversations"):
        many.download_files(["/workspace/n"])
    assert [run(Sandbox(sandboxed, session_id=lambda: "chosen"), thread) for thread in "ab"] == ["1", "2"]


def run_openai(tool, *call_ids, given="go", **options):
    calls = [[function_call("execute_code", json.dumps({"code": COUNT}), call_id=each)] for each in call_ids]
    agent = agents.Agent(name="analyst", model=ScriptedModel([*calls, [assistant_message("done")]]), tools=[tool])
    return asyncio.run(agents.Runner.run(agent, given, **options))


def last_output(result):
    return [each.output for each in result.new_items if each.type == "tool_call_output_item"][-1]


def test_openai_agents_follows_a_history_whose_ids_are_its_own(sandboxed):
    tool, memory = openai_agents.code_tool(sandboxed), agents.SQLiteSession("alice")
    ids = (f"call_{uuid.uuid4().hex}" for _ in range(9))
    assert last_output(run_openai(tool, next(ids), next(ids), session=memory)) == "2"
    bob = run_openai(tool, next(ids))
    assert last_output(bob) == "1"
    assert last_output(run_openai(tool, next(ids), session=memory)) == "3"
    assert last_output(run_openai(tool, next(ids), given=bob.to_input_list())) == "2"
    memory.close()
    counted = run_openai(tool, "call_0", "call_1")
    assert last_output(counted) == "2"
    assert last_output(run_openai(tool, "call_2", given=counted.to_input_list())).startswith("1\nNote: This is a new")


def test_openai_agents_keeps_a_session_through_approvals(sandboxed):
    tool = openai_agents.code_tool(sandboxed)
    tool.needs_approval = True
    result = run_openai(tool, "a", "b")
    while result.interruptions:
        state = result.to_state()
        state.approve(result.interruptions[0])
        result = asyncio.run(agents.Runner.run(result.last_agent, state))
    assert last_output(result) == "2"


def test_an_empty_id_is_nobodys_session(sandboxed):
    def model(messages, _):
        call = ToolCallPart("execute_code", {"code": COUNT})
        return ModelResponse([call if len(messages) < 5 else TextPart(messages[-1].parts[0].content)])

    agent = pydantic_ai.Agent(FunctionModel(model), tools=[pydantic_tool(sandboxed)])
    assert [agent.run_sync("go", conversation_id=each).output for each in ("", "", None, None)] == ["2"] * 4
    for tool, conversation in [(CodeTool(sandboxed), ""), (CodeTool(sandboxed, session_id=lambda: ""), None)]:
        with pytest.raises(OptionError, match="empty"):
            tool.run({"code": "1"}, conversation)
