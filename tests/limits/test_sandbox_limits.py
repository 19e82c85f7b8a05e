"""Processes, files and disk. Every cell here takes a fixed amount, so a limit that fails harms nothing."""

import os

import pytest

from kernelexec import BuiltInCodeExecutor, Mount
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.processes import descendants
from support import HANG, cases, printed, run_ok, running, told, wait_until

pytestmark = pytest.mark.slow

FILL = "import os, tempfile, time\ndef fill(file, megabytes): file.write(b'x' * (megabytes << 20)); file.flush()\n"
SLEEPERS = "import subprocess, time\nsleepers = [subprocess.Popen(['sleep', '60']) for _ in range({})]\n"


def test_too_many_processes_are_killed_and_variables_stay(confined):
    run_ok(confined, SLEEPERS.format(3) + "earlier = sleepers; time.sleep(0.4)")
    result = confined.run(SLEEPERS.format(20) + "time.sleep(60)")
    assert (result.status, result.error.name) == ("error", "TooManyProcesses")
    assert "8 processes (max_processes)" in result.errors
    assert told(result, "left_out")
    assert printed(confined, "[each.poll() for each in earlier]") == "[-9, -9, -9]"


def test_processes_that_multiply_are_stopped(confined):
    code = "import os, time\nfor _ in range(5): os.fork()\ntime.sleep(60)\nos._exit(0)"
    assert confined.run(code).error.name == "TooManyProcesses"
    assert printed(confined, "1 + 1") == "2"


def test_threads_are_limited(confined):
    code = "for _ in range(200 + 8 * os.cpu_count()): threading.Thread(target=time.sleep, args=[60]).start()"
    result = confined.run(f"import os, threading, time\n{code}\ntime.sleep(60)")
    assert result.status == "error"
    assert "max_processes" in result.errors or "can't start new thread" in result.errors


def test_open_files_and_file_size_are_limited(confined):
    assert "File too large" in confined.run("open('sparse', 'wb').truncate(31 << 20)").errors
    assert "Too many open files" in confined.run("[open('sparse') for _ in range(200)]").errors


@pytest.mark.parametrize(
    ("code", "cleanup"),
    cases(
        at_once=("fill(open('big', 'wb'), 25)", "os.remove('big')"),
        running_on=("fill(open('big', 'wb'), 25); time.sleep(60)", "os.remove('big')"),
        deleted=("held = tempfile.TemporaryFile(); fill(held, 25)", "held.close()"),
        empty_files=("for n in range(6000): open(f'f{n}', 'w').close()", "for n in os.listdir(): os.remove(n)"),
        deep=("os.makedirs('d/' * 140); time.sleep(60)", "os.removedirs('d/' * 140)"),
    ),
)
def test_a_full_disk_stops_the_cell_but_not_the_cleanup(confined, code, cleanup):
    result = confined.run(FILL + code)
    assert result.status == "error"
    assert result.error.name == "OutOfDisk"
    assert "20 MB (max_disk)" in result.errors
    run_ok(confined, f"import os, time; time.sleep(0.1)\n{cleanup}" if result.state == "kept" else "1")
    run_ok(confined, FILL + "fill(open('small', 'wb'), 1)")


def test_the_files_of_a_running_cell_do_not_excuse_it_from_being_measured(confined, monkeypatch):
    monkeypatch.setattr("kernelexec.kernel.limits.disk.filesystem_use", lambda paths: 0)  # Others free as much.
    run_ok(confined, "1")

    async def disk_of(core):
        return core.runtime.kernel.guard.disk

    disk = confined._handle.submit(disk_of).result()
    with running(confined, f"for n in range(4000): open(f'f{{n}}', 'w').close()\n{HANG}"):
        wait_until(lambda: disk.measure() > 4000 * 4096)
        long_enough = 0.011 + 20 * disk._walk_seconds
        disk._walk(cell_ended=False)
        assert disk.is_worth_settling(long_enough)


def test_a_session_that_is_over_cannot_add_more(confined):
    for name in "ab":
        assert confined.run(f"{FILL}fill(open('{name}', 'wb'), 25)").error.name == "OutOfDisk"


def test_an_excess_in_the_temporary_folder_is_removed(confined):
    result = confined.run(FILL + "fill(open(tempfile.gettempdir() + '/big', 'wb'), 25)")
    assert result.error.name == "OutOfDisk"
    assert told(result, "limit")
    left = "import os; 'big' in os.listdir(os.environ['TMPDIR']), os.path.isdir(os.environ['HOME'])"
    assert printed(confined, left) == "(False, True)"


def test_a_background_writer_is_ended(confined):
    writer = "until [ -e go ]; do sleep .01; done; for n in `seq 100`; do head -c 2M /dev/zero > f$n; sleep 0.03; done"
    run_ok(confined, f"import subprocess; writer = subprocess.Popen({writer!r}, shell=True)")

    def is_writing():
        return any(writer.encode() in proc.read(f"{pid}/cmdline") for pid in descendants(os.getpid()))

    wait_until(is_writing)
    confined.write_file("go", "")
    wait_until(lambda: not is_writing())
    assert len(confined.list_files()) < 100
    assert "max_disk" in told(run_ok(confined, "1"), "limit")


def test_links_and_holes_are_not_charged(confined):
    code = "fill(open('a', 'wb'), 12); os.link('a', 'b'); os.symlink('/usr', 'c'); open('d', 'w').truncate(25 << 20)"
    run_ok(confined, f"{FILL}{code}; time.sleep(1.2)")


def test_a_mount_is_charged_by_its_growth_and_left_alone(tmp_path):
    (tmp_path / "old").write_bytes(b"x" * (25 << 20))
    mounts = [Mount(path=tmp_path, writable=True)]
    with BuiltInCodeExecutor(max_disk=20, mounts=mounts) as executor, executor.session("mounted") as session:
        run_ok(session, f"{FILL}fill(open('{tmp_path}/a', 'wb'), 12)")
        assert session.run(f"fill(open('{tmp_path}/b', 'wb'), 12)").error.name == "OutOfDisk"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "old"]
