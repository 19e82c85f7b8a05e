"""What an agent gets where its builder has set no limit."""

import pytest

from kernelexec import BuiltInCodeExecutor, CodeTool, OptionError, executor_from_env, options
from kernelexec.platforms.container.options import ContainerOptions
from kernelexec.platforms.sandbox_options import KeptOptions, SandboxOptions, SessionOptions
from kernelexec.remote.ray.options import RayOptions
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.http.allowance import Allowance

SLOW = {"code": "import time; time.sleep(30)"}


@pytest.fixture
def machine(monkeypatch):
    def with_memory(megabytes):
        monkeypatch.setattr(options, "machine_memory", lambda: megabytes << 20)

    monkeypatch.delenv("SANDBOX_ENV", raising=False)
    with_memory(3000)
    return with_memory


@pytest.mark.parametrize(("total", "sandbox", "container"), [(1000, 512, 1024), (24_000, 8000, 8000)])
def test_auto_is_a_share_of_the_machine_and_never_below_the_default(machine, total, sandbox, container):
    machine(total)
    assert SandboxOptions.check(max_memory="auto").max_memory == sandbox
    assert ContainerOptions.check(container_image="image", max_memory="auto").max_memory == container


@pytest.mark.parametrize("model", [RayOptions, SessionOptions, KeptOptions])
def test_auto_travels_to_the_machine_that_runs_the_kernel(model):
    sent = model.check(max_memory="auto").model_dump(mode="json", include={"max_memory"})
    assert model.from_json(sent).max_memory == "auto"


@pytest.mark.parametrize("model", [SandboxOptions, RayOptions, SessionOptions])
@pytest.mark.parametrize(("value", "message"), [("2g", "a number of MB, or 'auto'$"), (1, "equal to 16$")])
def test_any_other_memory_limit_is_refused(model, value, message):
    with pytest.raises(OptionError, match=message):
        model.check(max_memory=value)


@pytest.mark.parametrize(("allowed", "given"), [(700, 700), (2000, "auto"), (None, "auto")])
def test_a_server_holds_auto_to_what_it_allows(machine, allowed, given):
    allowance = Allowance(Capacity(), allowed, False, {})
    assert allowance.check_options(SessionOptions(max_memory="auto")).max_memory == given


def test_the_tool_has_auto_memory_and_ten_minutes(machine):
    tool = CodeTool()
    with tool.executor:
        assert "1000 MB" in tool.description and "after 30 seconds, unless" in tool.description
        assert "up to 600" in tool.parameters["properties"]["timeout"]["description"]
        assert tool.run({"code": "len(b'x' * (600 << 20))", "timeout": 600}).result.status == "ok"
        assert "up to 600" in tool.run({**SLOW, "timeout": 601}).text
        assert "limit of 0.1 s" in tool.run({**SLOW, "timeout": 0.1}).text
        assert "limit of 0.2 s" in tool.run({**SLOW, "timeout": 600}, timeout=0.2).text
        tool.executor.session("own", timeout=0.3)
        assert "limit of 0.3 s" in tool.run({**SLOW, "timeout": 600}, "own").text


def test_what_a_builder_has_set_stands(machine):
    with executor_from_env(timeout=30, max_memory=100) as executor:
        tool = CodeTool(executor)
        assert "timeout" not in tool.parameters["properties"] and "100 MB" in tool.description


def test_a_session_can_have_auto_where_its_executor_has_not(machine):
    with BuiltInCodeExecutor(preload=[]) as executor:
        assert "512 MB" in executor.tool_definition().description
        result = executor.session("s", max_memory="auto").run("import time; x = b'x' * (1100 << 20); time.sleep(30)")
        assert "1000 MB (max_memory)" in result.errors
