"""A run ends as a program does."""

import json

import pytest

from kernelexec.cli import main

pytestmark = pytest.mark.slow

PROGRAM = """
import atexit, concurrent.futures, multiprocessing, sys, threading, time
atexit.register(print, 'bye'); atexit.register(print, 'warned', file=sys.stderr)
manager = multiprocessing.Manager()
multiprocessing.Process(target=lambda: time.sleep(0.6) or open('child', 'w').close()).start()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
go = threading.Event()
pool = concurrent.futures.ThreadPoolExecutor()
task = pool.submit(lambda: go.wait() and time.sleep(0.2) or print('late'))
# %%
go.set()
"""


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize("flags", [[], ["--session", "a", "--state-dir", "../state"]], ids=["unsaved", "saved"])
def test_threads_and_exit_handlers_are_heard(capsys, tmp_path, flags):
    assert main(["run", "-c", PROGRAM, *flags]) == 0
    out, err = capsys.readouterr()
    assert out == "late\nbye\n" and "warned\n" in err
    assert (tmp_path / "work" / "child").exists()


def test_json_has_what_is_printed_after_a_failure(capsys):
    assert main(["run", "--json", "-c", "import atexit; _ = atexit.register(print, 'bye')\n1 / 0\n# %%\n1"]) == 1
    document = json.loads(capsys.readouterr().out)
    assert (document["output"], document["after_cells"]) == ("bye\n", {"stdout": "bye\n", "stderr": ""})


def test_json_has_what_threads_and_handlers_print(capsys):
    assert main(["run", "--json", "-c", PROGRAM]) == 0
    assert json.loads(capsys.readouterr().out)["output"] == "late\nbye\n"


def test_a_thread_that_never_ends_runs_out_of_time(capsys):
    assert main(["run", "--timeout", "1", "-c", "import threading; threading.Timer(600, print).start()"]) == 124
    assert "not a daemon" in capsys.readouterr().err


def test_exit_ends_the_run_unless_the_cell_may_raise(capsys):
    code = "import sys; sys.exit()\n# %%\n" + PROGRAM + "sys.exit(0)\n# %%\nprint('never')"
    assert main(["run", "-c", '# %% tags=["raises-exception"]\n' + code]) == 0
    out, err = capsys.readouterr()
    assert out == "late\nbye\n" and "sys.exit() in cell 3 ended the run" in err
