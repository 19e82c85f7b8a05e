"""The ADK adapters, driven by ADK's own runner and a scripted model."""

import asyncio
import copy
import functools
import pickle
import uuid

import pytest
from google.adk.agents import LlmAgent
from google.adk.artifacts import FileArtifactService
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from kernelexec import BuiltInCodeExecutor
from kernelexec.adapters.adk import CodeExecutor, code_tool
from kernelexec.errors import OptionError, UnsupportedError

pytestmark = pytest.mark.slow

CHART = "import matplotlib.pyplot as plt\nplt.plot([1, x])\nplt.show()\nprint(x + 1)"
PNG = b"\x89PNG"


@pytest.fixture(scope="module")
def executor():
    with BuiltInCodeExecutor(timeout=60) as opened:
        yield opened


class ScriptedModel(BaseLlm):
    model: str = "scripted"
    script: list[types.Part] = []  # noqa: RUF012
    seen: types.Part | None = None

    async def generate_content_async(self, llm_request, stream=False):
        self.seen = llm_request.contents[-1].parts[-1]
        part = self.script.pop(0) if self.script else types.Part(text="Done.")
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


class Chat:
    def __init__(self, artifacts=None, **abilities):
        self.agent = LlmAgent(name="analyst", model=ScriptedModel(), **abilities)
        self.services = {"session_service": InMemorySessionService(), "artifact_service": artifacts}
        self.id = uuid.uuid4().hex

    def turn(self, part, *, app="app", user="ann", session=None, upload=None):
        """What the model is given after it answers with `part`."""

        async def run():
            runner = Runner(agent=self.agent, app_name=app, auto_create_session=True, **self.services)
            message = types.Content(role="user", parts=[upload or types.Part(text="Go on.")])
            async for _ in runner.run_async(user_id=user, session_id=session or self.id, new_message=message):
                pass

        self.agent.model.script = [part]
        asyncio.run(run())
        return self.agent.model.seen

    def call(self, arguments, **where):
        return self.turn(types.Part.from_function_call(name="execute_code", args=arguments), **where).function_response

    def block(self, code, **where):
        return self.turn(types.Part(text=f"```python\n{code}\n```"), **where).text

    def artifacts(self):
        service, where = self.services["artifact_service"], {"app_name": "app", "user_id": "ann", "session_id": self.id}
        names = asyncio.run(service.list_artifact_keys(**where))
        return {name: asyncio.run(service.load_artifact(filename=name, **where)).inline_data.data for name in names}


def test_the_tool_keeps_state_shows_charts_and_keeps_conversations_apart(executor):
    chat = Chat(tools=[code_tool(executor)])
    chat.call({"code": "x = 41"})
    answer = chat.call({"code": CHART})
    assert answer.response["output"].startswith("42")
    assert [part.inline_data.data[:4] for part in answer.parts] == [PNG]
    for where in ({"session": "other"}, {"user": "bob"}, {"app": "other"}):
        assert "NameError" in chat.call({"code": "x"}, **where).response["error"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({}, "one string"),
        ({"code": ["1"]}, "one string"),
        ({"code": "1", "language": "cobol"}, "Use python"),
        ({"code": "1", "session_id": "theirs"}, "without 'session_id'"),
    ],
)
def test_a_bad_call_is_told_to_the_model(executor, arguments, advice):
    assert advice in Chat(tools=[code_tool(executor)]).call(arguments).response["error"]


def test_the_code_executor_keeps_state_saves_charts_and_shares_with_the_tool(executor, tmp_path):
    chat = Chat(FileArtifactService(tmp_path), code_executor=CodeExecutor(executor), tools=[code_tool(executor)])
    chat.block("x = 41")
    text = chat.block(CHART)
    [(name, content)] = chat.artifacts().items()
    assert "42" in text and name in text and content.startswith(PNG)
    assert chat.call({"code": "x"}).response["output"] == "41"
    for where in ({"session": "other"}, {"user": "bob"}):
        assert "NameError" in chat.block("x", **where)


def test_any_written_file_becomes_an_artifact_of_this_conversation(executor, tmp_path):
    chat = Chat(FileArtifactService(tmp_path), code_executor=CodeExecutor(executor))
    chat.block(
        "import os\nos.mkdir('out')\n"
        "for name in ['out/a', 'out_a', 'user:b', 'metadata.json', ' ']: open(name, 'w').write('1')\n"
        "open('empty', 'w').close()\nopen('large', 'w').write('1' * 6_000_000)"
    )
    sizes = {name: len(content) for name, content in chat.artifacts().items()}
    assert sizes == {"out_a": 1, "_out_a": 1, "user_b": 1, "_metadata.json": 1, "_": 1, "empty": 0, "large": 6_000_000}
    chat.block("open('out_a', 'w').write('later')")
    assert [chat.artifacts()[name] for name in ("out_a", "_out_a")] == [b"1", b"later"]


def test_output_files_need_no_artifact_service(executor):
    text = Chat(code_executor=CodeExecutor(executor)).block(f"x = 41\nopen('a.txt', 'w').close()\n{CHART}")
    assert "42" in text and "created a.txt" in text


def test_resent_input_files_keep_their_edits(executor):
    chat = Chat(code_executor=CodeExecutor(executor, optimize_data_file=True))
    upload = types.Part.from_bytes(data=b"a,b\n1,2\n", mime_type="text/csv")
    chat.block("import glob, os\n[name] = glob.glob('*.csv')\nopen(name, 'a').write('3,4')", upload=upload)
    assert "1,2\n3,4" in chat.block("print(open(name).read())")
    chat.agent.code_executor = CodeExecutor(executor, optimize_data_file=True)
    assert "1,2\n3,4" in chat.block("print(open(name).read())\nos.remove(name)")
    assert "a,b\n1,2" in chat.block("print(open(name).read())")


def test_only_a_failed_cell_is_a_failure_and_it_keeps_its_output(executor):
    chat = Chat(code_executor=CodeExecutor(executor))
    warned = chat.block("import sys\nprint('before')\nprint('careful', file=sys.stderr)")
    assert "Code execution result" in warned and "before" in warned and "careful" in warned
    failed = chat.block("print(6 * 7)\n1 / 0")
    assert "Code execution result" not in failed and "42" in failed and "ZeroDivisionError" in failed


def test_timeout_seconds_stops_a_cell(executor):
    chat = Chat(code_executor=CodeExecutor(executor, timeout_seconds=1))
    assert "Timeout: the cell was stopped after its limit of 1 s" in chat.block("import time\ntime.sleep(20)")


def test_a_deep_copy_shares_sessions(executor):
    chat = Chat(code_executor=CodeExecutor(executor), tools=[code_tool(executor)])
    chat.block("x = 41")
    chat.agent = copy.deepcopy(chat.agent)
    assert "42" in chat.block("x + 1")
    assert chat.call({"code": "x"}).response["output"] == "41"


def test_a_pickle_keeps_the_settings_or_says_why_not(executor):
    original = CodeExecutor(functools.partial(BuiltInCodeExecutor, env={"COLOUR": "teal"}), timeout_seconds=50)
    restored = pickle.loads(pickle.dumps(original))
    with original.executor, restored.executor:
        assert restored.timeout_seconds == 50
        assert "teal" in Chat(code_executor=restored).block("import os\nos.environ['COLOUR']")
    assert pickle.loads(pickle.dumps(CodeExecutor())).executor is CodeExecutor().executor
    with pytest.raises(UnsupportedError, match=r"functools\.partial"):
        pickle.dumps(CodeExecutor(executor))


@pytest.mark.parametrize("option", [{"stateful": False}, {"timeout_seconds": 0}, {"timeout": 5}])
def test_an_option_that_would_do_nothing_is_refused(executor, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        CodeExecutor(executor, **option)
