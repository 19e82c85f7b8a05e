import asyncio
import importlib
import subprocess
import sys
import threading

import jsonschema
import pytest

from kernelexec import (
    BaseCodeExecutor,
    BuiltInCodeExecutor,
    CodeTool,
    MissingExtraError,
    OptionError,
    UnsafeLocalCodeExecutor,
    executor_from_env,
)


@pytest.fixture(scope="module")
def sandbox():
    with BuiltInCodeExecutor() as executor:
        yield executor


class Recorder(BaseCodeExecutor):
    def __init__(self):
        self.calls = []

    def execute(self, code, language="python", context=None, **options):
        self.calls.append((context.session_id, code))
        return {"errors": "no good", "exit_code": 1} if code == "fail" else {"output": code.upper()}


def test_a_tool_is_one_session(sandbox):
    tool = CodeTool(sandbox)
    tool("python", "x = 41")
    assert "42" in tool(language="Python", code="x + 1")
    assert "NameError" in CodeTool(sandbox)("python", "x")
    jsonschema.validate({"language": "python", "code": "x"}, tool.parameters)
    assert "30 seconds" in tool.description


@pytest.mark.parametrize(
    "arguments",
    [None, "", "{", b"\xff", "[]", {"code": ["1"]}, {"code": "1", "language": 3}, {"code": "1", "timeout": 9}],
)
def test_malformed_arguments_run_nothing(arguments):
    tool = CodeTool(Recorder())
    for reply in (tool.run(arguments), asyncio.run(tool.arun(arguments))):
        assert reply.is_error
        assert reply.text.startswith("Error: ")
    assert tool.executor.calls == []


def test_a_session_id_wins_over_the_conversation():
    executor = Recorder()
    for session_id in (None, "fixed", lambda: "chosen"):
        CodeTool(executor, session_id=session_id).run({"code": "1"}, "conversation")
    assert [session for session, _ in executor.calls] == ["conversation", "fixed", "chosen"]
    with pytest.raises(OptionError, match="should return a string"):
        CodeTool(executor, session_id=lambda: None).run({"code": "1"})


def test_an_executor_of_ones_own_needs_only_execute():
    tool = CodeTool(Recorder())
    assert "HELLO" in tool("python", "hello")
    assert "HELLO" in asyncio.run(tool.arun({"code": "hello"})).text
    failed = tool.run({"code": "fail"})
    assert failed.is_error
    assert "no good" in failed.text
    assert "Use python" in tool("bash", "ls")


def test_async_calls_wait_for_their_own_session_alone():
    release = threading.Event()

    class Held(Recorder):
        def execute(self, code, *arguments):
            assert code != "first" or release.wait(30)
            return super().execute(code, *arguments)

    async def main():
        queued = [asyncio.create_task(tool.arun({"code": code}, "a")) for code in ("first", "second")]
        await asyncio.create_task(tool.arun({"code": "other"}, "b"))
        release.set()
        await asyncio.gather(*queued)

    tool = CodeTool(Held())
    asyncio.run(main())
    assert [code for _, code in tool.executor.calls] == ["other", "first", "second"]


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (None, BuiltInCodeExecutor),
        (" ", BuiltInCodeExecutor),
        ("BuiltIn", BuiltInCodeExecutor),
        (" LOCAL\r\n", UnsafeLocalCodeExecutor),
    ],
)
def test_the_environment_picks_the_executor(monkeypatch, value, kind):
    monkeypatch.delenv("SANDBOX_ENV", raising=False)
    if value is not None:
        monkeypatch.setenv("SANDBOX_ENV", value)
    with executor_from_env(timeout=7) as executor:
        assert type(executor) is kind
        assert "7 seconds" in CodeTool(executor).description


def test_an_unknown_executor_lists_the_choices(monkeypatch):
    monkeypatch.setenv("SANDBOX_ENV", "lokal")
    with pytest.raises(OptionError, match=r"'lokal'.*builtin.*local"):
        CodeTool()


@pytest.mark.parametrize(
    ("adapter", "needed"),
    [("pydantic_ai", "pydantic_ai"), ("langchain", "langchain_core.messages"), ("openai_agents", "agents")],
)
def test_a_missing_framework_says_how_to_install_it(monkeypatch, adapter, needed):
    monkeypatch.setitem(sys.modules, needed, None)
    monkeypatch.delitem(sys.modules, f"kernelexec.adapters.{adapter}", raising=False)
    with pytest.raises(MissingExtraError, match=rf"pip install '\.\[{adapter.replace('_', '-')}\]'"):
        importlib.import_module(f"kernelexec.adapters.{adapter}")


def test_importing_kernelexec_imports_no_framework():
    code = "import sys, kernelexec, kernelexec.adapters.agkit; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "kernelexec" in loaded
    assert not loaded & {"ag2", "agents", "google.adk", "langchain_core", "langgraph", "mcp", "openai", "pydantic_ai"}
