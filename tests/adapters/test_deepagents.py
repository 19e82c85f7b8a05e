"""LangChain's own suite for sandbox backends, and a deep agent with a model that follows a script."""

import asyncio
import inspect
import re

import pytest
from deepagents import create_deep_agent
from deepagents.middleware.summarization import SummarizationMiddleware
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests.sandboxes import SandboxIntegrationTests

from kernelexec import BuiltInCodeExecutor, Mount
from kernelexec.adapters.deepagents import Sandbox

pytestmark = pytest.mark.slow


# These test `BaseSandbox`'s own methods for what it no longer does: refuse to overwrite, and glob relative paths.
OUTDATED = [
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
]
OUTDATED += [f"test_glob_with_{what}" for what in ("directories", "character_class", "question_mark")]


@pytest.mark.filterwarnings("ignore:Class-scoped fixtures")
class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(autouse=True)
    def outdated(self, request):
        request.applymarker(pytest.mark.xfail(request.node.name in OUTDATED, reason="no BaseSandbox passes this"))

    @pytest.fixture(scope="class")
    def sandbox(self, sandboxed):
        backend = Sandbox(sandboxed)
        with backend.session:
            yield backend


for _, method in inspect.getmembers(SandboxIntegrationTests, inspect.iscoroutinefunction):
    pytest.mark.asyncio(method)


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def calling(calls):
    script = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"c{n}"}]) for n, (name, args) in enumerate(calls)
    ]
    return Scripted(messages=iter([*script, AIMessage("Done.")]))


def test_an_agent_writes_runs_and_edits(sandboxed):
    calls = [
        ("write_file", {"file_path": "/workspace/a.py", "content": "print(6 * 7)\n"}),
        ("edit_file", {"file_path": "/workspace/a.py", "old_string": "7", "new_string": "8"}),
        ("execute", {"command": "python a.py; echo warned >&2; echo after; exit 3"}),
        ("execute", {"command": "sleep 60", "timeout": 1}),
        ("write_file", {"file_path": "/usr/bin/x", "content": ""}),
    ]
    backend = Sandbox(sandboxed)
    with backend.session:
        messages = create_deep_agent(calling(calls), backend=backend).invoke({"messages": "Go."})["messages"]
        _, _, ran, slow, outside = (each.text for each in messages if each.type == "tool")
        assert "48\nwarned\nafter" in ran and "3" in ran
        assert "killed at its timeout" in slow and "invalid_path" in outside
        assert backend.session.read_file("a.py") == b"print(6 * 8)\n"


@pytest.fixture(scope="module", params=["namespaces", "landlock"])
def executor(request):
    with BuiltInCodeExecutor(isolation=request.param, preload=[]) as executor:
        yield executor


@pytest.fixture
def backend(executor):
    backend = Sandbox(executor)
    with backend.session:
        yield backend


@pytest.mark.parametrize("is_async", [False, True])
def test_a_flood_goes_to_a_file_that_the_model_can_read(backend, is_async):
    calls = [
        ("execute", {"command": "seq 1 70000"}),
        ("read_file", {"file_path": "/large_tool_results/c0", "offset": 41_999, "limit": 1}),
        ("grep", {"pattern": "54321", "path": "/large_tool_results/", "output_mode": "content"}),
        ("ls", {"path": "/large_tool_results"}),
    ]
    agent, task = create_deep_agent(calling(calls), backend=backend), {"messages": "Go."}
    messages = (asyncio.run(agent.ainvoke(task)) if is_async else agent.invoke(task))["messages"]
    flood, read, found, listed = (each.text for each in messages if each.type == "tool")
    path = re.search(r"/\S+/large_tool_results/c0", flood)[0]
    assert len(flood) < 5000 and "42000" in read and "54321" in found and path in listed
    assert backend.execute(f"grep -c 7777 {path}").output == "7\n"
    assert not backend.session.list_files()


def test_summarised_history_is_kept(backend):
    summaries = Scripted(messages=iter(["A summary."] * 9))
    summarising = SummarizationMiddleware(summaries, backend=backend, trigger=("messages", 4), keep=("messages", 2))
    model = calling([("execute", {"command": f"echo step-{n}"}) for n in range(4)])
    create_deep_agent(model, backend=backend, middleware=[summarising]).invoke({"messages": "Go."})
    (history,) = backend.ls("/conversation_history").entries
    (download,) = backend.download_files([f"/conversation_history/{history['path'].rpartition('/')[2]}"])
    assert all(f"step-{n}".encode() in download.content for n in range(3))


def test_pictures_are_kept(backend):
    assert backend.upload_files([("/blobs/a", b"\x89")])[0].error is None
    assert backend.download_files(["/blobs/a"])[0].content == b"\x89"


@pytest.mark.parametrize("new", ["\x01" * 45_000, "é\n" * 1_000_000], ids=["inline", "uploaded"])
def test_a_large_edit(backend, new):
    backend.session.write_file("a.txt", "<old>")
    assert backend.edit(backend.execute("pwd").output.strip() + "/a.txt", "old", new).error is None
    assert backend.session.read_file("a.txt") == f"<{new}>".encode()


def test_a_long_command_runs_and_a_nul_is_refused(backend):
    done = backend.execute(f"wc -c <<'END'\n{'$' * 200_000}\nEND\ncat; exit 3")
    assert (done.output, done.exit_code) == ("200001\n", 3)
    assert "NUL" in backend.execute("echo \0" + " " * 200_000).output


def test_a_mount_keeps_its_place(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    with BuiltInCodeExecutor(
        isolation="namespaces", preload=[], mounts=[Mount(path=tmp_path, target="/blobs")]
    ) as executor:
        assert Sandbox(executor).read("/blobs/a.txt").file_data["content"] == "mine"
