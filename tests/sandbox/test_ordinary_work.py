"""What the guards must leave working."""

import pytest

from support import cases, printed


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
        user=("import getpass; print(getpass.getuser())", "sandbox"),
    ),
)
def test_ordinary_work(inside, code, expected):
    assert printed(inside, code) == expected


@pytest.mark.slow
def test_an_installed_kernel(make_sandbox):
    with make_sandbox(kernel="python3") as executor:
        assert printed(executor.session("a"), "6 * 7") == "42"
