"""Each tool in its framework's own agent loop, with a scripted model."""

import asyncio
import base64
import json
import uuid
from dataclasses import dataclass, field

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import after_model, wrap_tool_call
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langsmith import tracing_context
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from kernelexec import BuiltInCodeExecutor
from kernelexec.adapters.langchain import code_tool as langchain_tool
from kernelexec.adapters.openai_agents import code_tool as openai_tool
from kernelexec.adapters.pydantic_ai import code_tool as pydantic_tool

pytestmark = pytest.mark.slow

CHART = "import matplotlib.pyplot as plt\nplt.plot([1, x])\nprint(x + 1)"


@pytest.fixture(scope="module")
def sandbox():
    with BuiltInCodeExecutor() as executor:
        yield executor


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(pydantic_ai.models, "ALLOW_MODEL_REQUESTS", False)
    agents.set_tracing_disabled(True)
    with tracing_context(enabled=False):
        yield


@dataclass
class Seen:
    """A tool's reply, as the model got it."""

    text: str
    images: list[bytes] = field(default_factory=list)


def as_json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


class PydanticAI:
    def __init__(self, executor):
        self.tool = pydantic_tool(executor)

    def talk(self, conversation, *turns):
        """The model makes each turn's calls in one message. Returns the replies in its last input."""
        script = [[ToolCallPart("execute_code", as_json(call)) for call in turn] for turn in turns]
        inputs = []

        def model(messages, _):
            inputs[:] = [part for message in messages for part in message.parts if isinstance(part, ToolReturnPart)]
            return ModelResponse(script.pop(0) if script else [TextPart("done")])

        agent = pydantic_ai.Agent(FunctionModel(model), tools=[self.tool])
        assert agent.run_sync("go", conversation_id=conversation).output == "done"
        return [Seen(part.model_response_str(), [file.data for file in part.files]) for part in inputs]


class OpenAIAgents:
    def __init__(self, executor):
        self.tool = openai_tool(executor, session_id=lambda: self.conversation)

    def talk(self, conversation, *turns):
        self.conversation = conversation
        script = [[function_call("execute_code", as_json(c), call_id=uuid.uuid4().hex) for c in turn] for turn in turns]
        model = ScriptedModel([*script, [assistant_message("done")]])
        run = agents.Runner.run(agents.Agent(name="analyst", model=model, tools=[self.tool]), "go", max_turns=20)
        assert asyncio.run(run).final_output == "done"
        outputs = [item["output"] for item in model.calls[-1].input if item.get("type") == "function_call_output"]
        return [
            Seen(out)
            if isinstance(out, str)
            else Seen(out[0]["text"], [base64.b64decode(image["image_url"].split(",")[1]) for image in out[1:]])
            for out in outputs
        ]


class ChatModel(GenericFakeChatModel):
    last_input: list | None = None

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *args, **kwargs):
        self.last_input = messages
        return super()._generate(messages, *args, **kwargs)


@after_model(can_jump_to=["model"])
def retry_invalid_json(state, runtime):
    message = state["messages"][-1]
    return {"jump_to": "model"} if message.invalid_tool_calls and not message.tool_calls else None


class LangChain:
    def __init__(self, executor, *middleware):
        self.tool = langchain_tool(executor)
        self.middleware = [retry_invalid_json, *middleware]

    def invoke(self, agent, *arguments):
        return agent.invoke(*arguments)

    def talk(self, conversation, *turns):
        def message(turn):
            calls = [{"name": "execute_code", "args": call, "id": uuid.uuid4().hex} for call in turn]
            return AIMessage("", **{"invalid_tool_calls" if isinstance(turn[0], str) else "tool_calls": calls})

        model = ChatModel(messages=iter([*map(message, turns), AIMessage("done")]))
        agent = create_agent(model, [self.tool], middleware=self.middleware)
        state = self.invoke(agent, {"messages": "go"}, {"configurable": {"thread_id": conversation}})
        assert state["messages"][-1].content == "done"
        return [
            Seen(reply.text, [base64.b64decode(b["base64"]) for b in reply.content_blocks if b["type"] == "image"])
            for reply in model.last_input
            if isinstance(reply, ToolMessage)
        ]


class AsyncLangChain(LangChain):
    def invoke(self, agent, *arguments):
        return asyncio.run(agent.ainvoke(*arguments))


@pytest.fixture(params=[PydanticAI, OpenAIAgents, LangChain, AsyncLangChain])
def framework(request, sandbox):
    return request.param(sandbox)


def test_a_conversation_keeps_its_state_and_sees_its_chart(framework):
    first, second = uuid.uuid4().hex, uuid.uuid4().hex
    _, drawn = framework.talk(first, [{"code": "x = 41"}], [{"language": "python", "code": CHART}])
    assert "42" in drawn.text
    assert [image[:4] for image in drawn.images] == [b"\x89PNG"]
    assert "NameError" in framework.talk(second, [{"code": "x"}])[0].text
    assert "82" in framework.talk(first, [{"code": "x * 2"}])[0].text


def test_repeated_mistakes_are_told_to_the_model(framework):
    mistakes = [
        ('{"code": ', "Error|malformed"),
        ("[1]", "JSON object|malformed"),
        ({}, "one string"),
        ({"code": 7}, "one string"),
        ({"code": "1", "language": "cobol"}, "cobol"),
        ({"code": "1", "language": ["python"]}, "language"),
        ({"code": "1", "session_id": "theirs"}, "session_id"),
        ({"code": "1", "self": 1, "config": {"configurable": {"thread_id": "theirs"}}}, "config"),
    ]
    *refused, mended = framework.talk("mistakes", *([call] for call, _ in mistakes), [{"code": "6 * 7"}])
    for seen, (_, words) in zip(refused, mistakes, strict=True):
        assert any(word in seen.text for word in words.split("|")), seen
    assert "42" in mended.text


def test_the_calls_of_one_message_run_in_order(framework):
    calls = [{"code": "order = []"}, *({"code": f"order.append({n})"} for n in range(10)), {"code": "order"}]
    assert str(list(range(10))) in framework.talk("order", calls)[-1].text


def test_langchain_goes_on_without_a_call_that_middleware_answered(sandbox):
    @wrap_tool_call
    def refuse(request, handler):
        call = request.tool_call
        return ToolMessage("no", tool_call_id=call["id"]) if call["args"]["code"] == "1" else handler(request)

    refused, answered = LangChain(sandbox, refuse).talk("order", [{"code": "1"}, {"code": "6 * 7"}])
    assert (refused.text, answered.text.strip()) == ("no", "42")


def test_langchain_marks_a_failure_and_works_outside_a_graph(sandbox):
    tool = langchain_tool(sandbox)
    assert tool.invoke({"type": "tool_call", "name": tool.name, "id": "1", "args": {"code": "1/0"}}).status == "error"
    assert "42" in tool.invoke({"code": "6 * 7"})
    assert set(tool.args) == {"code", "language", "timeout"}
