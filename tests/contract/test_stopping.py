"""Timeouts, interrupts and crashes."""

import pytest

from kernelexec import CodeExecutorContext
from support import HANG, cases, kinds, numbers, printed, run_ok, running, told

PRELUDE = "import asyncio, concurrent.futures as cf, ctypes, os, re, signal, subprocess, threading, time\nmine = 1"


@pytest.mark.whole_on("namespaces", "landlock", "portable")
@pytest.mark.parametrize(
    "code",
    cases(
        loop="while True: pass",
        flood="while True: print('x' * 999)",
        displays="while True: display(1)",
        lock="threading.Event().wait()",
        awaited="await asyncio.sleep(600)",
        busy_coroutine="await asyncio.sleep(0)\nwhile True: pass",
        asyncio_run="asyncio.run(asyncio.sleep(600))",
        system="os.system('sleep 600')",
        shell="!sleep 600",
        bash="get_ipython().run_cell_magic('bash', '', 'sleep 600')",
        regex="re.match('(a+)+$', 'a' * 60 + 'b')",
        sigint_ignored="signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
        retrying="while True:\n    try: time.sleep(600)\n    except Exception: pass",
        slow_repr="type('A', (), {'__repr__': lambda _: time.sleep(600)})()",
    ),
)
def test_a_timeout_keeps_state_and_output(session, code):
    run_ok(session, PRELUDE)
    result = session.run(f"print('so far')\n{code}", timeout=0.3)
    assert (result.status, result.exit_code, result.state) == ("timeout", 124, "kept")
    assert result.output.startswith("so far\n") and "0.3 s" in result.errors
    assert printed(session, "mine") == "1"


def test_a_timeout_shows_where_the_cell_was(session):
    assert "time.sleep(600)" in session.run(HANG, timeout=0.3).errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    cases(
        swallowed="while True:\n    try: time.sleep(600)\n    except BaseException: pass",
        native="sum(range(10**14))",
    ),
)
def test_what_ignores_the_interrupt_is_killed(fragile_session, code):
    run_ok(fragile_session, PRELUDE)
    result = fragile_session.run(f"print('so far')\n{code}", timeout=0.3)
    assert (result.status, result.state, result.output) == ("timeout", "lost", "so far\n")
    assert kinds(result) == [result.state]
    assert printed(fragile_session, "'mine' in dir()") == "False"


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("ctypes.string_at(0)", 139), ("os.abort()", 134), ("os._exit(7)", 7), ("os.kill(os.getpid(), 15)", 143)],
)
def test_a_crash_is_reported_and_the_session_carries_on(fragile_executor, fragile_session, code, exit_code):
    context = CodeExecutorContext(fragile_session.session_id, {"seed": 5})
    result = fragile_executor.execute(f"{PRELUDE}\nprint('last words')\n{code}", context=context)
    assert (result["status"], result["exit_code"], result["state"]) == ("crashed", exit_code, "lost")
    assert result["output"] == "last words\n"
    after = fragile_session.run("seed, 'mine' in dir()")
    assert (after.output, after.state) == ("(5, False)\n", "kept")


def test_an_interrupt_stops_only_the_running_cell(session):
    run_ok(session, "mine = 1")
    with running(session) as result:
        assert session.interrupt()
        assert (result.result().status, result.result().exit_code) == ("interrupted", 130)
    assert not session.interrupt()
    assert printed(session, "mine") == "1"


def test_a_timeout_spares_an_earlier_cells_process(session):
    run_ok(session, "import subprocess\nserver = subprocess.Popen(['sleep', '600'])")
    session.run(HANG, timeout=0.1)
    assert printed(session, "server.poll() is None") == "True"


def test_a_restart_stops_the_cell_and_keeps_seeds_and_files(executor, session, context):
    context.set_variable("seed", 5)
    executor.execute("mine = open('kept', 'w')", context=context)
    with running(session) as result:
        session.restart()
        assert result.result().status == "interrupted"
    assert printed(session, "import os\nseed, 'mine' in dir(), os.path.exists('kept')") == "(5, False, True)"


def test_leaving_a_stream_stops_its_cell(session):
    events = session.stream(f"mine = 1\nprint('begun')\n{HANG}", timeout=600)
    next(events)
    events.close()
    assert printed(session, "mine") == "1"


@pytest.mark.also_remote
def test_a_result_that_was_made_but_never_read_has_its_notices_repeated(session):
    run_ok(session, "x = 1")
    events = session.stream("print('begun', flush=True); import os; os._exit(1)")
    next(events)
    session.variables()  # This waits for the cell's result to be made.
    events.close()
    assert 2 in numbers(told(session.run("x"), "earlier_rollback"))
    assert session.run("x").notices == []
