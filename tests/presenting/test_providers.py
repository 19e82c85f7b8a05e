"""Messages and tool definitions against the providers' own types. No client is built."""

import json
from collections.abc import Iterator

import jsonschema
import pytest
from anthropic.types import ToolParam, ToolResultBlockParam
from google.genai import types as gemini
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from kernelexec import OptionError, ToolDefinition

PLOT_THEN_RAISE = "import matplotlib.pyplot as plt\nplt.figure(figsize=(24, 6))\nplt.plot([1, 3, 2])\nplt.show()\n1 / 0"


def consumed(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: consumed(each) for key, each in value.items()}
    return [consumed(each) for each in value] if isinstance(value, list | Iterator) else value


def check(kind, value):
    adapter = TypeAdapter(kind)
    # Unknown keys are dropped, so they show as a difference.
    assert consumed(adapter.validate_python(json.loads(json.dumps(value)))) == value


def check_messages(result):
    check(ToolResultBlockParam, result.to_anthropic("id"))
    check(FunctionCallOutput, result.to_openai("id"))
    check(list[ChatCompletionMessageParam], result.to_openai_chat("id"))
    return gemini.Part.model_validate(result.to_gemini("execute_code", "id")).function_response


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text", "text": "a", "unknown": 1},
        {"type": "image", "source": {"type": "base64", "media_type": "image/svg+xml", "data": ""}},
    ],
)
def test_the_check_refuses_a_wrong_shape(block):
    with pytest.raises((ValueError, AssertionError)):
        check(ToolResultBlockParam, {"type": "tool_result", "tool_use_id": "id", "content": [block]})


def test_plain_output(session):
    arguments = {"code": "print(42)", "language": "python"}
    jsonschema.validate(arguments, ToolDefinition().parameters)
    result = session.run(**arguments)
    assert check_messages(result).response == {"output": "42"}
    assert result.to_openai_chat("id") == [{"role": "tool", "tool_call_id": "id", "content": "42"}]


def test_a_cell_that_plots_and_then_raises(session):
    result = session.run(PLOT_THEN_RAISE)
    response = check_messages(result)
    assert response.response["error"].count("ZeroDivisionError: division by zero") == 1
    assert response.parts[0].inline_data.data.startswith(b"\x89PNG")
    block = result.to_anthropic("id")
    assert ([part["type"] for part in block["content"]], block["is_error"]) == (["text", "image"], False)
    assert result.to_anthropic("id", max_images=0)["is_error"]
    assert [part["type"] for part in result.to_openai("id")["output"]] == ["input_text", "input_image"]
    assert [message["role"] for message in result.to_openai_chat("id")] == ["tool", "user"]
    assert result.to_text(40) == "ZeroDivisionError: division by zero"


def test_a_syntax_error_is_told_once(session):
    assert session.run("x = = 1").to_text().count("SyntaxError") == 1


def test_tool_definitions():
    tool = ToolDefinition(["python", "SQL"], timeout=30, max_memory=512, network=False, instructions="Be brief.")
    check(ToolParam, tool.to_anthropic())
    check(FunctionToolParam, tool.to_openai())
    check(ChatCompletionFunctionToolParam, tool.to_openai_chat())
    [declared] = gemini.Tool.model_validate(tool.to_gemini()).function_declarations
    assert declared.parameters_json_schema["properties"]["language"]["enum"] == ["python", "sql"]
    assert all(fact in tool.description for fact in ("python, sql", "30 seconds", "512 MB", "no network", "Be brief."))
    assert "network" not in ToolDefinition().description
    assert ToolDefinition("bash").parameters["required"] == ["code", "language"]


@pytest.mark.parametrize("option", [{"name": "run code"}, {"languages": []}, {"languages": None}, {"timeout": -1}])
def test_a_bad_definition_is_named(option):
    with pytest.raises(OptionError, match=next(iter(option))):
        ToolDefinition(**option)
