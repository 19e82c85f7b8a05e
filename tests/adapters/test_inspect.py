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
from inspect_ai.tool import bash, bash_session, python, text_editor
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


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Returns a function that runs an evaluation whose model makes some calls in each sample, and returns its log."""
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def evaluate(samples, calls, **config):
        def answer(messages, *_):
            turn = sum(each.role == "tool" for each in messages)
            call = calls[turn] if turn < len(calls) else None
            output = ModelOutput.for_tool_call("mockllm", *call) if call else ModelOutput.from_content("m", "Done.")
            output.usage = ModelUsage()  # Or Inspect would download a tokeniser to count with.
            return output

        tools = use_tools(bash(), python(), text_editor(), bash_session(wait_for_output=1))
        task = Task(samples, solver=[tools, generate()], sandbox=("kernelexec", Config(**config)))
        model = get_model("mockllm/model", custom_outputs=answer)
        (log,) = eval(task, model, log_dir=os.fspath(tmp_path), display="none")
        return log

    return evaluate


def answers(log, number=0):
    assert log.status == "success", log.error
    return [each for each in log.samples[number].messages if each.role == "tool"]


def test_an_evaluation_gives_each_sample_its_own_sandbox(evaluate):
    calls = [("bash", {"command": "ls; cat given.txt; touch made"}), ("python", {"code": "bytearray(400 << 20)"})]
    log = evaluate([Sample("Go.", files={"given.txt": f"sample {n}"}) for n in range(2)], calls, max_memory=64)
    for number in range(2):
        listed, greedy = (each.text for each in answers(log, number))
        assert listed == f"given.txt\nsample {number}" and "memory limit" in greedy
    assert not SandboxEnvironment._executors


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_sample_is_set_up_and_outlasts_commands_that_cannot_run(evaluate, isolation):
    commands = ["echo \0", "#" * 200_000, "echo \ud800", "cat made; ls $TMPDIR"]
    sample = Sample("Go.", setup="#!/bin/sh\necho ready > made")
    log = evaluate([sample], [("bash", {"command": each}) for each in commands], isolation=isolation)
    nul, long, unencodable, last = answers(log)
    assert "null byte" in nul.error.message and "128 KB" in long.text and "was not run" in unencodable.text
    assert last.text in ("ready\n", "ready\nhome\n")


def test_a_missing_folder_fails_the_command(environment):
    done = asyncio.run(environment.exec(["true"], cwd="nowhere"))
    assert not done.success and "nowhere" in done.stderr


def test_the_injected_tools_work(evaluate):
    calls = [
        ("text_editor", {"command": "create", "path": "a.txt", "file_text": "one\n"}),
        ("text_editor", {"command": "str_replace", "path": "a.txt", "old_str": "one", "new_str": "two"}),
        ("bash_session", {"action": "type_submit", "input": "word=$(cat a.txt)"}),
        ("bash_session", {"action": "type_submit", "input": "echo $word$word > b; mv b b.txt"}),
        ("bash", {"command": "for _ in {1..600}; do cat b.txt 2> /dev/null && break; sleep 0.1; done"}),
    ]
    umask = os.umask(0o002)  # Inspect refuses a /var/tmp that a group can write.
    try:
        assert answers(evaluate([Sample("Go.")], calls, isolation="namespaces"))[-1].text == "twotwo\n"
    finally:
        os.umask(umask)


def test_the_injected_tools_say_what_they_need(evaluate):
    log = evaluate([Sample("Go.")], [("text_editor", {"command": "view", "path": "."})], isolation="landlock")
    assert "namespaces sandbox" in log.error.message


def test_a_config_comes_back_from_a_log_and_a_bad_one_is_an_option_error():
    config = Config(mounts=("/data",), network=("pypi.org",))
    assert Config(**config.model_dump(mode="json")) == config
    with pytest.raises(OptionError, match="did you mean 'network'"):
        Config(netwrok=True)
