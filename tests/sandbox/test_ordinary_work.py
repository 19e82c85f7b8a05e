"""What the guards must leave working."""

import hashlib
import shutil

import pytest

from kernelexec import PathError
from kernelexec.platforms import system_files
from support import cases, printed, run_ok

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("code", "expected"),
    cases(
        pool=("import multiprocessing as m\nwith m.Pool(2) as pool: print(pool.map(abs, [-1, -2]))", "[1, 2]"),
        manager=("import multiprocessing as m\nwith m.Manager() as manager: print(manager.list([1]))", "[1]"),
        kill=("import subprocess\np = subprocess.Popen(['sleep', '60']); p.kill(); p.wait()", "-9"),
        kill_group=(
            "import os, subprocess\np = subprocess.Popen(['sleep', '60'], start_new_session=True)\n"
            "os.killpg(p.pid, 15); p.wait()",
            "-15",
        ),
        sqlite=(
            "import sqlite3\ndb = sqlite3.connect('a.db')\n"
            "db.executescript('pragma journal_mode=wal; create table t(a); insert into t values (7)')\n"
            "db.execute('select a from t').fetchone()",
            "(7,)",
        ),
        tempfile=("import tempfile\nwith tempfile.TemporaryDirectory(), tempfile.TemporaryFile(): print(1)", "1"),
        copytree=(
            "import os, shutil\nos.makedirs('a/b'); open('a/b/c', 'w').close(); os.utime('a/b/c', (5, 5))\n"
            "os.symlink('b', 'a/link'); shutil.copytree('a', 'copy', symlinks=True); os.path.getmtime('copy/b/c')",
            "5.0",
        ),
        script=("!echo 'echo ran' > s.sh && chmod +x s.sh && touch s.sh && ./s.sh", "ran"),
        script_with_pools=(
            "open('job.py', 'w').write('''import multiprocessing as m\\nif __name__ == '__main__':\\n"
            "    print([m.get_context(way).Pool(1).apply(abs, [-1]) for way in ('fork', 'spawn')])''')\n"
            "import sys\n!{sys.executable} job.py",
            "[1, 1]",
        ),
        shared_memory=(
            "from multiprocessing.shared_memory import SharedMemory as S\n"
            "a = S(create=True, size=1); a.buf[0] = 7; b = S(a.name); print(b.buf[0]); a.unlink()",
            "7",
        ),
        joblib=("import joblib, os; joblib.Parallel(2)([joblib.delayed(os.getpid)()]) != [os.getpid()]", "True"),
        archive=("!echo a > a && tar cf a.tar a && mkdir b && tar xf a.tar -C b && cp -a b c && cat c/a", "a"),
        own_owner=("import os; open('a', 'w').close(); os.chown('a', os.getuid(), -1); print(1)", "1"),
        writable=(
            "import os; [os.access(path, os.W_OK) for path in ('.', '/dev/null', '/usr')]",
            "[True, True, False]",
        ),
        user=("import getpass; print(getpass.getuser())", "sandbox"),
    ),
)
def test_ordinary_work(inside, code, expected):
    assert printed(inside, code) == expected


def test_an_installed_kernel(make_sandbox):
    with make_sandbox(kernel="python3") as executor:
        assert printed(executor.session("a"), "6 * 7") == "42"


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_converts_a_file(inside):
    result = inside.run("!soffice --headless --convert-to pdf a.csv", input_files={"a.csv": "a,b"}, timeout=100)
    assert inside.read_file("a.pdf").startswith(b"%PDF"), result.errors


def test_configuration_is_shown_only_as_its_package_installed_it(make_sandbox, tmp_path, monkeypatch):
    shipped = "colour = blue"
    files = {name: tmp_path / name for name in ("shipped", "edited", "private", "added")}
    for path in files.values():
        path.write_text(shipped)
    files["edited"].write_text("token = secret")
    files["private"].chmod(0o600)
    checksum = hashlib.md5(shipped.encode()).hexdigest()
    records = "".join(f" {path} {checksum}\n" for name, path in files.items() if name != "added")
    (tmp_path / "status").write_text(f"Package: paint\nSection: graphics\nConffiles:\n{records}")
    monkeypatch.setattr(system_files, "DPKG_STATUS", tmp_path / "status")
    with make_sandbox() as executor:
        readable = [name for name, path in files.items() if not executor.execute(f"open({str(path)!r})")["error"]]
    assert readable == ["shipped"]


@pytest.mark.parametrize("folder", ["/mnt/data", "/workspace"])
def test_the_usual_folders_are_the_workspace_or_the_error_says_what_to_do(inside, way, folder):
    result = inside.run(
        f"import matplotlib.pyplot as p; p.plot([1]); p.savefig('{folder}/a b.png')\n!find {folder} -type f"
    )
    if way.startswith("landlock"):
        assert f"{folder} cannot be used here. Use paths relative to the current directory." in result.errors
    else:
        assert (result.output, len(result.images)) == (f"{folder}/a b.png\n", 1)
        assert [file.path for file in result.files] == ["a b.png"]


def test_file_calls_take_a_path_or_link_as_the_model_writes_it(inside):
    inside.write_file("/mnt/data/in/a b.txt", "x")
    own = printed(inside, "import os; print(os.path.abspath('in/a b.txt'))")
    for path in (own, "/workspace/in/a b.txt", "sandbox:/mnt/data/in/a%20b.txt", "sandbox:/mnt/data/in/a b.txt"):
        assert inside.read_file(path) == b"x"
    for path in ("/mnt/data/../x", "/mnt/database/x", "sandbox:/mnt/data/%2e%2e/x", "sandbox:/etc/passwd", "/mnt/data"):
        with pytest.raises(PathError):
            inside.read_file(path)


def test_what_is_read_only_in_the_workspace_is_so_under_each_name(make_sandbox, way, tmp_path):
    (tmp_path / "data").mkdir()
    options = {"working_directory": tmp_path} if way.startswith("namespaces") else {}
    with make_sandbox(mounts=[tmp_path / "data"], **options) as executor:
        assert executor.execute("open('/mnt/data/data/x', 'w')")["status"] == "error"
    assert not (tmp_path / "data/x").exists()


def test_a_deliverable_in_the_temporary_folder_is_named_once(inside):
    run_ok(
        inside, "import os, tempfile\ndef put(name): open(os.path.join(tempfile.gettempdir(), name), 'w').write('x')"
    )
    (notice,) = inside.run("put('report.xlsx'); put('cache.bin'); put('tmpa1b2c3d4.png')").notices
    assert "'report.xlsx'" in notice and notice.count("'") == 2
    assert inside.run("put('copied.csv'); open('copied.csv', 'w').close()").notices == []


def test_the_engines_signals_are_sent_while_others_arrive(sandbox):
    code = """
import os, signal
from kernelexec_kernel.processes import send_signal
arrived = []
signal.signal(signal.SIGALRM, lambda *_: None)
signal.signal(signal.SIGUSR1, lambda *_: arrived.append(1))
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
try:
    send_signal([os.getpid()] * 1000, signal.SIGUSR1)
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
len(arrived)
"""
    with sandbox.session("signals") as session:
        assert printed(session, code) == "1000"
