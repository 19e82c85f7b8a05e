"""Real snapshots against the limits. Every cell here takes a fixed amount."""

import pytest

from kernelexec import UndoError
from support import printed, run_ok

pytestmark = pytest.mark.slow

FRAME = "import numpy as np, pandas as pd, os, time; frame = pd.DataFrame(np.ones((300 << 14, 8)), copy=False)"
REWRITE = "frame.iloc[:, :] = {}; time.sleep(0.1)"


@pytest.fixture(scope="module")
def executor(make_executor):
    with make_executor(max_memory=512) as opened:
        yield opened


def test_a_large_frame_that_is_rewritten_comes_back(session):
    run_ok(session, FRAME)
    for value in (2, 3):
        run_ok(session, REWRITE.format(value))
    for _ in range(2):
        result = session.run(REWRITE.format(9) + "; os._exit(1)")
        assert (result.status, result.state) == ("crashed", "rolled_back")
    run_ok(session, REWRITE.format(4))
    session.undo()
    result = run_ok(session, "time.sleep(0.1); print(frame.iat[-1, -1])")
    assert result.output == "3.0\n"
    assert "max_memory" not in " ".join(result.notices)


def test_a_memory_kill_rolls_back(session):
    run_ok(session, FRAME)
    result = session.run("more = b'x' * (400 << 20); time.sleep(60)")
    assert (result.status, result.state) == ("out_of_memory", "rolled_back")
    assert printed(session, "print(frame.iat[0, 0])") == "1.0"


def test_creeping_over_the_limit_leaves_a_state_that_can_run(make_executor):
    with make_executor(max_memory=32) as executor, executor.session("creeping") as session:
        for _ in range(3):
            run_ok(session, "import time; held = []")
            results = [session.run("held.append(b'x' * (2 << 20))") for _ in range(24)]
            assert {each.state for each in results} == {"kept", "rolled_back"}
            kept = sum(each.status == "ok" for each in results)
            assert printed(session, "time.sleep(0.1); len(held)") == str(kept)


def test_the_budget_drops_the_oldest_snapshot_first(make_executor):
    with make_executor(max_snapshot_memory=100, undo_depth=3) as executor, executor.session("budget") as session:
        for n in range(4):
            run_ok(session, f"import time; held = bytes([{n}]) * (70 << 20); open('f', 'w').write('{n}')")
        run_ok(session, "time.sleep(0.3)")
        with pytest.raises(UndoError, match="max_snapshot_memory"):
            session.undo(3)
        assert session.read_file("f") == b"3"
        session.undo(2)
        assert printed(session, "held[0], open('f').read()") == "(2, '2')"


@pytest.mark.parametrize(
    "breach",
    ["open('big', 'wb').write(b'x' * (25 << 20))", "for _ in range(20): subprocess.Popen(['sleep', '60'])"],
    ids=["disk", "processes"],
)
def test_other_breaches_roll_back(confined, breach):
    run_ok(confined, "import os, subprocess, time; rows = [1]")
    assert confined.run(f"rows.clear()\n{breach}\ntime.sleep(60)").state == "rolled_back"
    assert printed(confined, "rows, os.listdir()") == "([1], [])"
