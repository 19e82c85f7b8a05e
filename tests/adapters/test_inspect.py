"""Inspect's own self-check, and a whole evaluation with a model that follows a script."""

import asyncio
import contextlib
import inspect
import os

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from kernelexec import OptionError
from kernelexec.adapters.inspect_ai import Config, SandboxEnvironment

pytestmark = pytest.mark.slow
CHECKS = dict(inspect.getmembers(self_check, lambda each: getattr(each, "__name__", "").startswith("test_")))


@pytest.fixture(scope="module")
def environment(sandboxed):
    yield SandboxEnvironment(sandboxed.async_session("inspect"))
    sandboxed.session("inspect").close()


@pytest.mark.parametrize("name", CHECKS)
def test_self_check(environment, name):
    needs_root = name.endswith("_as_user")
    with pytest.raises(SandboxUserUnsupportedError) if needs_root else contextlib.nullcontext():
        asyncio.run(CHECKS[name](environment))


def test_an_evaluation_gives_each_sample_its_own_sandbox(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def answer(messages, *_):
        calls = [("bash", {"command": "ls; cat given.txt; touch made"}), ("python", {"code": "bytearray(400 << 20)"})]
        turn = sum(each.role == "tool" for each in messages)
        output = (
            ModelOutput.for_tool_call("mockllm", *calls[turn]) if turn < 2 else ModelOutput.from_content("m", "Done.")
        )
        output.usage = ModelUsage()  # Or Inspect would download a tokeniser to count with.
        return output

    samples = [Sample("Go.", files={"given.txt": f"sample {number}"}) for number in range(2)]
    task = Task(
        samples, solver=[use_tools(bash(), python()), generate()], sandbox=("kernelexec", Config(max_memory=64))
    )
    (log,) = eval(task, get_model("mockllm/model", custom_outputs=answer), log_dir=os.fspath(tmp_path), display="none")
    assert log.status == "success", log.error
    for number, sample in enumerate(log.samples):
        listed, greedy = (each.text for each in sample.messages if each.role == "tool")
        assert listed == f"given.txt\nsample {number}" and "memory limit" in greedy
    assert not SandboxEnvironment._executors


def test_a_config_comes_back_from_a_log_and_a_bad_one_is_an_option_error():
    config = Config(mounts=("/data",), network=("pypi.org",))
    assert Config(**config.model_dump(mode="json")) == config
    with pytest.raises(OptionError, match="did you mean 'network'"):
        Config(netwrok=True)
