import asyncio
import base64
import os

import jsonschema
import pytest

from kernelexec import OptionError
from kernelexec.adapters import agkit

pytestmark = pytest.mark.slow


def file_tools(directory):
    context = {"working_directory": str(directory), "fs_operator": agkit.LocalFileOperator()}
    tools = {tool.name: tool for tool in agkit.FilesystemToolkit(name="files", context=context).get_tools()}

    def call(name, **arguments):
        jsonschema.validate(arguments, tools[name].schema)
        return asyncio.run(tools[name].execute(arguments))

    return call


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def lines():
    return []


@pytest.fixture(scope="module")
def run(directory, lines):
    async def on_stderr(message):
        lines.append(message)

    executor = agkit.BuiltInCodeExecutor(
        envs={"CITY": "Oslo"}, working_directory=directory, on_stdout=lines.append, on_stderr=on_stderr
    )
    yield lambda code, language="python": asyncio.run(executor.invoke({"language": language, "code": code}))
    asyncio.run(executor.close())


def test_state_results_and_charts(run):
    assert run("import os; city = os.environ['CITY']").success
    assert run("city").data.results[0].text == "'Oslo'"
    drawn = run("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()").data
    assert base64.b64decode(drawn.results[0].png) == drawn.images[0].to_bytes()


def test_callbacks_get_whole_lines(run, lines):
    lines.clear()
    result = run(
        "import sys, time\nprint('a', end='', flush=True); time.sleep(0.1)\n"
        "print('b\\r\\n\\nc', end=''); print('careful', file=sys.stderr)"
    )
    assert [message.line for message in lines if not message.error] == ["ab", "", "c"]
    assert [message.line for message in lines if message.error] == ["careful"]
    assert result.data.stderr == "careful\n"


def test_a_result_says_what_its_output_leaves_out(run):
    data = run("print('\\r10%\\r20%')").data
    assert data.stdout == "20%\n" and "progress display" in data.notices[0]


def test_failures_are_results(run):
    for result, word in ((run("1/0"), "ZeroDivisionError"), (run("1", "cobol"), "cobol"), (run(None), "code")):
        assert not result.success
        assert word in result.error


def test_timeout_ms_stops_a_cell():
    async def main():
        async with agkit.UnsafeLocalCodeExecutor(timeout_ms=300) as executor:
            return await executor.execute({"code": "import time; time.sleep(20)"})

    result = asyncio.run(main())
    assert not result.success
    assert "0.3" in result.error


@pytest.mark.parametrize("name", ["timeout_ms", "envs", "on_stdout", "no_such_option"])
def test_a_bad_option_is_named(name):
    with pytest.raises(OptionError, match=name):
        agkit.BuiltInCodeExecutor(**{name: "wrong"})


def test_a_written_script_runs_in_the_sandbox(run, directory):
    call = file_tools(directory)
    assert call("write_file", path="jobs/sum.py", content="print(6 * 7); open('out.txt', 'w').write('ok')").success
    assert run("import runpy; _ = runpy.run_path('jobs/sum.py')").data.stdout == "42\n"
    assert call("read_file", path="out.txt").data["content"] == "ok"


def test_the_tools_stay_in_their_directory(run, directory, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("private")
    relative = os.path.relpath(secret, directory)
    links = {"far": str(tmp_path), "absolute": str(secret), "relative": relative}
    assert run(f"import os\nfor name, target in {links}.items(): os.symlink(target, name)").success
    call = file_tools(directory)
    for path in ("far/secret.txt", "absolute", "relative", relative, str(secret)):
        assert not call("read_file", path=path).success
        assert not call("write_file", path=path, content="changed").success
        assert not call("edit_file", path=path, old_text="private", new_text="changed").success
        call("delete_file", path="far/secret.txt")
    assert call("search_files", text="private").data["matches"] == []
    assert not call("list_files", path="..").success
    assert secret.read_text() == "private"


def test_editing_keeps_a_files_form(tmp_path):
    call, file = file_tools(tmp_path), tmp_path / "a.txt"
    file.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\ntwo\r\n")
    assert "2 times" in call("edit_file", path="a.txt", old_text="two", new_text="2").error
    assert "not in" in call("edit_file", path="a.txt", old_text="six", new_text="6").error
    assert call("edit_file", path="a.txt", old_text="one\ntwo", new_text="1\n2").success
    assert file.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\ntwo\r\n"


def test_listing_searching_paging_and_deleting(tmp_path):
    call = file_tools(tmp_path)
    call("write_file", path="src/a.py", content="x = 1\nTotal = (2\n")
    call("write_file", path="long.txt", content="x" * 100_000 + "end")
    (tmp_path / "binary").write_bytes(b"\xff")
    assert call("list_files", glob="**/*.py").data["files"] == [{"path": "src/a.py", "size": 17}]
    match = {"path": "src/a.py", "line": 2, "text": "Total = (2"}
    assert call("search_files", text="total = (").data == {"matches": [match], "skipped": 1, "truncated": False}
    offset = call("read_file", path="long.txt").data["next_offset"]
    assert call("read_file", path="long.txt", offset=offset).data["content"] == "end"
    assert call("delete_file", path="src/a.py").success
    assert not (tmp_path / "src/a.py").exists()


@pytest.mark.parametrize("arguments", [None, "{", {"path": 3}, {"cls": 1}, {1: 1}, {"path": "\0"}])
def test_malformed_file_arguments_are_failures(tmp_path, arguments):
    for tool in agkit.FilesystemToolkit(context={"working_directory": tmp_path}).get_tools():
        result = asyncio.run(tool.execute(arguments))
        assert not result.success
        assert result.error
