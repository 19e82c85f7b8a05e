"""The AG2 adapters, driven by AG2's own agent and a scripted model."""

import asyncio
import json

import pytest
from ag2 import Agent, testing
from ag2.events import ModelResponse, ToolCallEvent, ToolResultsEvent
from ag2.tools import SandboxCodeTool

from kernelexec import BuiltInCodeExecutor
from kernelexec.adapters.ag2 import CodeEnvironment, code_tool
from kernelexec.errors import UnsupportedLanguageError

pytestmark = pytest.mark.slow

CHART = "import matplotlib.pyplot as plt\nplt.plot([1, x])\nplt.show()\nprint(x + 1)"


@pytest.fixture(scope="module")
def executor():
    with BuiltInCodeExecutor(timeout=60) as opened:
        yield opened


class ScriptedModel(testing.TestConfig):
    """Calls the tool with the user's message as its arguments, and keeps what comes back."""

    def __init__(self, tool):
        super().__init__()
        self.tool_name, self.results = tool.name, []

    def create(self):
        return self

    async def __call__(self, messages, context, **options):
        for message in messages:
            if isinstance(message, ModelResponse):
                message.to_api()  # As a provider's client does.
        if isinstance(messages[-1], ToolResultsEvent):
            self.results.append(messages[-1].results[0].result.parts)
            step = "Done."
        else:
            step = ToolCallEvent(name=self.tool_name, arguments=messages[-1].parts[0].content)
        return await testing.TestClient(step, raise_tool_errors=False)(messages, context)


def converse(tool, *conversations):
    """What the model was given after each call."""
    model = ScriptedModel(tool)
    agent = Agent("analyst", config=model, tools=[tool])

    async def run():
        for calls in conversations:
            speaker = agent
            for arguments in calls:
                speaker = await speaker.ask(arguments)

    asyncio.run(run())
    return model.results


def call(code, language="python"):
    return json.dumps({"code": code, "language": language})


def test_the_tool_keeps_state_shows_charts_and_keeps_conversations_apart(executor):
    _, (text, image), (other,) = converse(code_tool(executor), [call("x = 41"), call(CHART)], [call("x")])
    assert text.content.startswith("42")
    assert (image.media_type, image.data[:4]) == ("image/png", b"\x89PNG")
    assert "NameError" in other.content


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ('{"code": "1', "not valid JSON"),
        ("[1]", "JSON object"),
        ('{"code": 1}', "one string"),
        (call("1", "cobol"), "Use python"),
        ('{"code": "1", "session_id": "theirs"}', "without 'session_id'"),
    ],
)
def test_a_bad_call_is_told_to_the_model(executor, arguments, advice):
    [(text,)] = converse(code_tool(executor), [arguments])
    assert text.content.startswith("Error: ") and advice in text.content


def test_the_environment_keeps_state_and_keeps_conversations_apart(executor):
    tool = SandboxCodeTool(CodeEnvironment(executor))
    results = converse(tool, [call("x = 41"), call(CHART), call("(exit 3)", "bash")], [call("x")])
    _, chart, shell, other = (text.content for (text,) in results)
    assert chart.startswith("42") and "not attached" in chart and "exit code" not in chart
    assert shell.endswith("[exit code: 3]")
    assert "NameError" in other and other.endswith("[exit code: 1]")


def test_the_environment_runs_only_its_languages(executor):
    environment = CodeEnvironment(executor, languages=["python"])
    assert environment.supported_languages == ("python",)
    (refused,), (malformed,) = converse(SandboxCodeTool(environment), [call("echo", "bash"), '{"language": "python"}'])
    assert refused.content.endswith("Use python\n[exit code: 1]")
    assert "required" in malformed.content
    with pytest.raises(UnsupportedLanguageError, match="code_tool"):
        CodeEnvironment(executor, languages=["sql"])


def test_a_session_id_joins_conversations(executor):
    _, (text,) = converse(code_tool(executor, session_id="team"), [call("x = 41")], [call("x")])
    assert text.content == "41"


@pytest.mark.parametrize("make", [code_tool, lambda executor: SandboxCodeTool(CodeEnvironment(executor))])
def test_the_calls_of_one_message_run_in_order(executor, make):
    tool = make(executor)
    codes = ["order = []", *(f"order.append({n})" for n in range(20)), "print(order)"]
    model = testing.TrackingConfig(
        testing.TestConfig([ToolCallEvent(tool.name, arguments=call(c)) for c in codes], ".")
    )
    asyncio.run(Agent("analyst", config=model, tools=[tool]).ask("Go."))
    assert str(list(range(20))) in model.mock.call_args.args[0].results[-1].result.parts[0].content
