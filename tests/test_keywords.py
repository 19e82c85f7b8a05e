"""What a type checker is told of the options is what is checked at run time."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import pytest

import kernelexec
from kernelexec import ExecutionResult, Mount, OptionError, Secret, Share, ToolDefinition
from kernelexec.api import keywords
from kernelexec.options import CellOptions, Options
from kernelexec.platforms.container.options import ContainerOptions
from kernelexec.platforms.sandbox_options import SandboxOptions, SessionOptions
from kernelexec.remote.http.options import RemoteOptions
from kernelexec.remote.ray.options import RayOptions
from kernelexec.remote.vendors.e2b import E2BOptions
from kernelexec.remote.vendors.vertex import VertexOptions

EXECUTORS = {
    kernelexec.BuiltInCodeExecutor: SandboxOptions,
    kernelexec.UnsafeLocalCodeExecutor: Options,
    kernelexec.ContainerCodeExecutor: ContainerOptions,
    kernelexec.RayCodeExecutor: RayOptions,
    kernelexec.RemoteCodeExecutor: RemoteOptions,
    kernelexec.E2BCodeExecutor: E2BOptions,
    kernelexec.VertexAiCodeExecutor: VertexOptions,
}

PROGRAM = """\
from pathlib import Path
from kernelexec import *
from kernelexec.adapters import agkit, pydantic_ai

executor = BuiltInCodeExecutor(network=["pypi.org"], state_dir="state", mounts=["/a", Mount(path="/b", target="/c")])
UnsafeLocalCodeExecutor(Path("."), tools={"size": len}, secrets={"KEY": Secret("a long value")}, on_audit=print)
session = executor.session("s", cwd="work", mounts=[Share(name="data", target="/data")], max_memory=None)
session.run("1", input_files={"a": "text"}, on_stdout=print).output.upper()
executor.execute("1", context=CodeExecutorContext("s", {"x": 1}), timeout=5)
pydantic_ai.code_tool(executor, session_id=lambda: "s", answer_after=5)

BuiltInCodeExecutor(netwrok=True)  # call-arg
BuiltInCodeExecutor(state_dir=5)  # arg-type
UnsafeLocalCodeExecutor(network=True)  # call-arg
ContainerCodeExecutor("image", max_disk=5)  # call-arg
RayCodeExecutor(namespace=5)  # arg-type
RemoteCodeExecutor("url", max_memory=5)  # call-arg
E2BCodeExecutor(ttl="long")  # arg-type
VertexAiCodeExecutor("project", ttl=5)  # call-arg
executor_from_env(timout=5)  # call-arg
SessionManager(LocalLauncher(), undo_depth="two")  # arg-type
executor.session("s", state_dir="state")  # call-arg
executor.async_session("s", timeout="long")  # arg-type
executor.execute("1", timout=5)  # call-arg
executor.tool_definition(nmae="run")  # call-arg
session.run("1", timout=5)  # call-arg
CodeExecutorContext(sesion_id="s")  # call-arg
CodeTool(executor, max_char=5)  # call-arg
CodeTool(executor).run({}, atomic="yes")  # arg-type
pydantic_ai.code_tool(executor, max_char=5)  # call-arg
agkit.BuiltInCodeExecutor(netwrok=True)  # call-arg
Mount(path=5)  # arg-type

async def main() -> None:
    (await executor.async_session("s").run("1")).output.upper()
    await executor.aexecute("1", timout=5)  # call-arg
"""


def parameters(function):
    """Returns the type of each keyword that a type checker allows."""
    hints = get_type_hints(function)
    found = {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.VAR_KEYWORD:
            found |= get_type_hints(*get_args(hints[name]))
        elif name != "self":
            found[name] = hints[name]
    return found


def plain_types(annotation):
    """Returns the members of a union that are taken as they are given, unlike paths and collections."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return {each for each in members if each in (bool, int, float, NoneType) or get_origin(each) is Literal}


def assert_agree(given, model):
    checked = get_type_hints(model)
    for name in model.model_fields:
        takes_none = {NoneType} if name in ("tools", "docker_config") else set()  # Their checks make it a dict.
        resolved = {Literal["auto"]} if name == "max_memory" else set()
        assert plain_types(given[name]) == plain_types(checked[name]) | takes_none | resolved, name


@pytest.mark.parametrize(("executor", "model"), EXECUTORS.items())
def test_an_executor_declares_the_options_that_it_checks(executor, model):
    given, named = parameters(executor.__init__), inspect.signature(executor).parameters
    assert_agree(given, model)
    assert given.keys() - named.keys() <= model.model_fields.keys()
    for name in named.keys() & model.model_fields.keys():
        assert named[name].default in (model.model_fields[name].default, inspect.Parameter.empty, None)


def test_a_session_and_a_cell_declare_the_options_that_they_check():
    given = get_type_hints(keywords.SessionKeywords)
    assert given.keys() == SessionOptions.model_fields.keys()
    assert_agree(given, SessionOptions)
    assert_agree(get_type_hints(keywords.CellKeywords), CellOptions)


@pytest.mark.parametrize(
    ("declared", "function", "own"),
    [
        (keywords.RunKeywords, kernelexec.Session.run, {"code", "language"}),
        (keywords.CellKeywords, kernelexec.Session.stream, {"code", "language"}),
        (keywords.CellKeywords, kernelexec.Session.submit, {"code", "language"}),
        (keywords.RunKeywords, kernelexec.BuiltInCodeExecutor.execute, {"code", "language", "context"}),
        (keywords.DefinitionKeywords, ToolDefinition.__init__, {"languages"}),
        (keywords.ToolKeywords, kernelexec.CodeTool.__init__, {"executor"}),
    ],
)
def test_keywords_that_are_passed_on_are_those_of_the_function_that_gets_them(declared, function, own):
    assert get_type_hints(declared) == {name: each for name, each in parameters(function).items() if name not in own}


def test_managers_and_the_chosen_executor_take_the_options_of_all_that_they_stand_for():
    assert get_type_hints(keywords.ManagerKeywords).keys() == {
        *SandboxOptions.model_fields,
        *ContainerOptions.model_fields,
    }
    everything = {name for executor in EXECUTORS for name in parameters(executor.__init__)}
    assert parameters(kernelexec.executor_from_env).keys() == everything


@pytest.mark.slow
def test_mypy_reports_each_mistake_and_nothing_else(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # Other packages take minutes to check, and are no part of these signatures.
    quick = ["--no-site-packages", "--follow-imports=silent", "--config-file=", f"--cache-dir={tmp_path / 'cache'}"]
    command = [sys.executable, "-m", "mypy", "--strict", *quick, program]
    done = subprocess.run(command, cwd=Path(kernelexec.__file__).parents[1], capture_output=True, text=True)
    found = re.findall(r"program\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.M)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line], done


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mount(path=5), "Invalid path=5: it should be a path"),
        (lambda: Mount(path="/data", writeable=True), "did you mean 'writable'"),
        (lambda: Share(name="data"), "Invalid target"),
        (lambda: Secret("a long value", hosts=5), "Invalid hosts"),
        (lambda: ToolDefinition(secrets=5), "Invalid secrets"),
        (lambda: ExecutionResult.from_dict({"status": "fine"}), "Invalid status"),
        (lambda: kernelexec.CodeExecutorContext(working_directory=5), "Invalid working_directory"),
    ],
)
def test_a_bad_argument_to_a_public_class_is_an_option_error(build, message):
    with pytest.raises(OptionError, match=message):
        build()


@pytest.mark.parametrize("option", ["languages", "instructions"])
def test_a_bad_argument_to_the_code_tool_is_an_option_error(option):
    with kernelexec.UnsafeLocalCodeExecutor() as executor, pytest.raises(OptionError, match=f"Invalid {option}"):
        kernelexec.CodeTool(executor, **{option: 5})
