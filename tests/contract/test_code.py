"""Code as models write it."""

import pytest

from support import cases, printed, run_ok


@pytest.mark.parametrize(
    "code",
    cases(
        fenced="```python\nprint(42)\n```",
        fence_unclosed="```py\nprint(42)",
        fence_on_one_line="```python print(42)```",
        windows="\ufeff```Python\r\nif True:\r\n    print(42)\r\n```\r\n",
        inner_fence="text = '''\n```\n'''\nlen(text) + 37",
        indented="    x = 42\n    print(x)",
        indented_after_comment="# Answer\n    x = 42\n    print(x)",
        prompts=">>> x = 42\n>>> x",
        main="if __name__ == '__main__':\n    print(42)",
        argparse="import argparse\np = argparse.ArgumentParser(); p.add_argument('-n', default=42); p.parse_args().n",
        awaited="import asyncio\nawait asyncio.sleep(0, 42)",
        asyncio_run="import asyncio\nasyncio.run(asyncio.sleep(0, 42))",
        both="import asyncio\nasyncio.run(asyncio.sleep(0, 40)) + await asyncio.sleep(0, 2)",
        old_loop="import asyncio\nasyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 42))",
        pickled="import pickle\nclass A: n = 42\npickle.loads(pickle.dumps(A())).n",
        source="import inspect\ndef f(): return 42\ninspect.getsource(f).split()[-1] == '42' and f()",
        process_pool="import multiprocessing as mp\ndef f(n): return n\nwith mp.Pool(2) as p: print(*p.map(f, [42]))",
        shell="n = 42\n!echo {n}",
        shell_capture="lines = !echo 42\nint(lines[0])",
        bash="%%bash\necho 42",
        bash_after_comment="# Answer\n%%bash\necho 42",
        magic="%matplotlib inline\n%config InlineBackend.figure_format = 'retina'\n42",
        magic_name="time = 42\ntime",
    ),
)
def test_code_runs_as_written(session, code):
    result = run_ok(session, code)
    assert result.output == "42\n"


@pytest.mark.parametrize("code", ["", "# nothing", "```python\n```", "42;", "None"])
def test_some_cells_say_nothing(session, code):
    assert printed(session, code) == ""


def test_notebook_habits(session):
    run_ok(session, "20")
    assert printed(session, "_ + 1") == "21"
    assert "number of items" in printed(session, "len?")
    assert "Wall time" in printed(session, "%time 1")


def test_exit_still_works_after_a_reset(session):
    assert session.run("%reset -f\nexit(3)").exit_code == 3


def test_a_task_outlives_its_cell(session):
    run_ok(session, "import asyncio\ntask = asyncio.create_task(asyncio.sleep(0.01, 5))\nawait asyncio.sleep(0)")
    assert printed(session, "await task") == "5"


def test_a_module_in_the_workspace_can_be_imported_and_run(session):
    run_ok(session, "%%writefile tools.py\nanswer = 42")
    assert printed(session, "import tools\ntools.answer") == "42"
    assert printed(session, "%run tools.py\nanswer") == "42"


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("exit()", 0), ("quit(2)", 2), ("sys.exit(0)", 0), ("sys.exit('no data')", 1), ("await f()", 3)],
)
def test_exit_ends_only_the_cell(session, code, exit_code):
    result = session.run(f"import sys\nasync def f(): sys.exit(3)\nmine = 1\n{code}\nmine = 2")
    assert (result.status, result.exit_code) == ("error" if exit_code else "ok", exit_code)
    assert printed(session, "mine") == "1"


@pytest.mark.parametrize("code", ["input('? ')", "sys.stdin.read()", "list(sys.stdin)", "getpass.getpass()"])
def test_reading_stdin_fails(session, code):
    assert session.run(f"import getpass, sys\n{code}").error.name == "EOFError"


@pytest.mark.parametrize(
    "code",
    cases(
        fork="if os.fork(): os.wait()",
        fork_and_exit="os.wait() if os.fork() else sys.exit()",
        reset="%reset -f",
        globals_cleared="globals().clear()",
        builtins_shadowed="list = str = open = len = None",
        folder_removed="os.mkdir('d'); os.chdir('d'); os.rmdir('../d')",
        path_cleared="sys.path.clear()",
        environment_cleared="os.environ.clear()",
        warnings_raise="import warnings; warnings.simplefilter('error')",
        hooks="sys.excepthook = sys.displayhook = None",
        recursion_limit="sys.setrecursionlimit(100)",
        json_patched="import json; json.dumps = json.loads = None",
        json_settings="import json; json.JSONEncoder.item_separator = '\\n'; json.JSONEncoder.ensure_ascii = False",
        json_classes_patched="import json; json.JSONEncoder.encode = json.JSONDecoder.decode = None",
        loop_closed="import asyncio; asyncio.get_event_loop().close()",
        debugger="breakpoint()",
        children_ignored="import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        child_reads_stdin="!cat",
    ),
)
def test_the_session_survives_meddling(session, code):
    assert session.run(f"import os, sys\n{code}").status in ("ok", "error")
    result = run_ok(session, "import asyncio\nprint('fine')\nawait asyncio.sleep(0, 1)")
    assert (result.output, result.state) == ("fine\n1\n", "kept")
