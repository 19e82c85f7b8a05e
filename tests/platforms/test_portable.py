"""The sandbox that macOS gets. `scripts/without-linux` runs these with Linux's own calls taken away."""

import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from kernelexec import BuiltInCodeExecutor, KernelStartError, UndoError, UnsafeLocalCodeExecutor
from kernelexec_kernel.platforms import IS_LINUX
from servers.serving import new_session, run, running_server
from support import printed, run_ok, told, wait_until

pytestmark = pytest.mark.slow
ISOLATION = "portable" if IS_LINUX else "auto"
CRASH = "import os; os._exit(1)"


@pytest.fixture(scope="module")
def portable():
    with BuiltInCodeExecutor(isolation=ISOLATION, max_memory=300, max_disk=50, max_processes=8) as executor:
        yield executor


@pytest.fixture
def session(portable):
    with portable.session(uuid.uuid4().hex) as opened:
        yield opened


def test_a_crash_and_an_undo_go_back_to_saved_variables_and_say_so(session):
    run_ok(session, "import numpy as np; a = np.arange(3); numbers = (n for n in [1]); open('f', 'w').write('old')")
    crashed = session.run(f"a += 1; open('f', 'w').write('new'); {CRASH}")
    assert crashed.state == "rolled_back" and "`numbers`" in told(crashed, "left_out")
    assert printed(session, "a += 1; print(a, open('f').read())") == "[1 2 3] old"
    session.undo()
    undone = session.run("print(a)")
    assert undone.output == "[0 1 2]\n" and "saved copy" in told(undone, "left_out")


def test_the_worker_never_forks_and_a_save_leaves_pending_rows(session):
    run_ok(session, "import os, duckdb; forks = []; os.register_at_fork(before=lambda: forks.append(1))")
    run_ok(session, "db = duckdb.connect(); db.execute('CREATE TABLE t AS SELECT 7'); db.execute('FROM range(2)');")
    session.checkpoint("made")
    with session.fork(uuid.uuid4().hex, at="made") as fork:
        assert printed(fork, "db.execute('FROM t').fetchall()") == "[(7,)]"
    assert printed(session, "db.fetchall(), forks").endswith("([(0,), (1,)], [])")


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("held = b'x' * (600 << 20)", "OutOfMemory"),
        ("open('big', 'wb').write(bytes(80 << 20))", "OutOfDisk"),
        ("import subprocess; [subprocess.Popen(['sleep', '20']) for _ in range(12)]", "TooManyProcesses"),
    ],
)
def test_limits(session, code, error):
    run_ok(session, "x = 1")
    assert session.run(f"x = 2; {code}; import time; time.sleep(20)").error.name == error
    assert printed(session, "x") == "1"


def test_old_snapshots_make_room():
    with BuiltInCodeExecutor(isolation=ISOLATION, max_snapshot_memory=16) as executor:
        session = executor.session("s")
        run_ok(session, "held = b'x' * (10 << 20)")
        run_ok(session, "x = 1")
        with pytest.raises(UndoError, match="max_snapshot_memory"):
            session.undo()
        assert session.run(CRASH).state == "rolled_back" and printed(session, "x") == "1"


def test_a_pool_of_processes(session):
    code = "import concurrent.futures as f\nwith f.ProcessPoolExecutor(1) as pool: print(pool.submit(abs, -2).result())"
    assert printed(session, code) == "2"


@pytest.mark.parametrize("make", [lambda: BuiltInCodeExecutor(isolation=ISOLATION), UnsafeLocalCodeExecutor])
def test_no_background_process_outlives_its_session(make):
    with make() as executor:
        session = executor.session("s")
        pids = [
            session.command("sleep 60 > /dev/null & echo $!").stdout,
            printed(session, "!sleep 60 > /dev/null & echo $!"),
        ]
        if executor.is_supported_language("bash"):
            pids.append(printed(session, "sleep 60 & echo $!", language="bash"))
        sleepers = [psutil.Process(int(pid)) for pid in pids]
    wait_until(lambda: not any(map(is_alive, sleepers)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_nothing_runs_if_the_confinement_does_nothing(tmp_path):
    (tmp_path / "nono_py.py").write_text(
        "from unittest.mock import Mock\nCapabilitySet = AccessMode = apply = Mock()\n"
    )
    with (
        BuiltInCodeExecutor(isolation=ISOLATION, env={"PYTHONPATH": str(tmp_path)}) as executor,
        pytest.raises(KernelStartError, match=r"not refuse reading a file .* or writing .* or signalling"),
    ):
        executor.session("s").run(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_the_server_starts():
    with running_server("--isolation", ISOLATION) as server, server.client() as client:
        assert run(client, new_session(client), "6 * 7")["output"] == "42\n"


def test_the_readmes_first_command(tmp_path):
    examples = Path(__file__).parents[2] / "examples"
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "sales.xlsx").write_bytes((examples / "sales.xlsx").read_bytes())
    command = ["run", "--isolation", ISOLATION, "--working-directory", "work", examples / "analysis.py"]
    done = subprocess.run([sys.executable, "-m", "kernelexec", *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "work" / "report.docx").exists() and list((tmp_path / "charts").iterdir())
