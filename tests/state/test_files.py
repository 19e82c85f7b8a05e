"""Capturing and restoring a folder, with no kernel."""

import contextlib
import errno
import mmap
import os
import py_compile
import shutil
import sqlite3
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec.errors import LimitError, StateError
from kernelexec.state import chunks, files, restoration
from kernelexec.state.files import WORKSPACE, FileHistory, copy_folder
from kernelexec.state.states import State
from kernelexec.state.trees import Root
from kernelexec.workspace import Folder, remove_tree


def picture(root):
    def describe(path):
        status = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        if not path.is_file():
            return status.st_mode
        names = sorted(str(each.relative_to(root)) for each in paths if os.path.samestat(each.lstat(), status))
        return status.st_mode, status.st_mtime_ns, path.read_bytes(), names

    paths = [Path(top, name) for top, directories, names in os.walk(root) for name in directories + names]
    return {str(path.relative_to(root)): describe(path) for path in paths}


class History:
    """One folder's history. It also stands for the processes that work there."""

    def __init__(self, base, contents, budget=1000):
        self.root, self.budget, self.mapped, self.written = base / "work", budget, set(), set()
        self.root.mkdir()
        for path, data in contents.items():
            Folder(self.root).write(path, data)
        self.chunks, self.roots = chunks.Chunks(base / "chunks"), {WORKSPACE: Root(self.root)}
        self.files = FileHistory(self.chunks)
        self.files.processes = self
        self.record()

    def open_files(self):
        return [(inode, 0) for inode in self.mapped]

    def mapped_files(self):
        return self.mapped

    def written_files(self):
        return self.written

    def record(self):
        return self.files.record(self.roots, self.budget)

    def roll_back(self):
        return self.files.roll_back(self.roots).notices

    def undo(self, step):
        return self.files.undo(self.roots, step).notices if step else []

    def capture(self):
        """Returns a state as a later process would read it."""
        state = State(0, {}, self.files.capture(self.roots, {})[0])
        return State.read(self.chunks, state.write(self.chunks))

    def restore(self, state):
        return self.files.restore(self.roots, state.files, self.files.prepare(self.roots, state.files)).notices

    def stored_bytes(self, *states):
        self.chunks.sweep(lambda: self.files.digests().union(*(state.digests() for state in states)))
        return sum(path.stat().st_size for path in self.chunks.folder.glob("*"))


@pytest.fixture
def begin(tmp_path):
    with contextlib.ExitStack() as stack:

        def begin(*arguments, **options):
            history = History(tmp_path, *arguments, **options)
            stack.callback(history.files.monitor.close)
            return history.root, history

        yield begin


def edit(root, kind, name, other, data):
    path = root / name
    with contextlib.suppress(OSError):
        if kind == "write":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        elif kind == "mkdir":
            path.mkdir(parents=True)
        elif kind == "remove":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        elif kind == "rename":
            path.rename(root / other)
        elif kind == "link":
            path.symlink_to("missing/" + other)
        elif kind == "hard link":
            if not path.is_symlink():
                (root / other).hardlink_to(path)
        elif kind == "chmod":
            path.chmod(stat.S_IMODE(path.stat().st_mode) ^ 0o011)
        elif kind == "through a mapping":  # As such a write may, it leaves the times as they were.
            if (root / "mapped").is_file():
                with open(root / "mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                    status, mapped[:] = os.fstat(file.fileno()), data.ljust(4)
                os.utime(root / "mapped", ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            with contextlib.closing(sqlite3.connect(root / "db", isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = off")
                database.execute("CREATE TABLE IF NOT EXISTS t (n)")
                database.execute("INSERT INTO t VALUES (?)", [data])


NAMES = st.sampled_from(["a", "b", "a/a", "a/b", "a.b", ".git/a/b"])
KINDS = ["write", "write", "mkdir", "remove", "rename", "link", "hard link", "chmod", "through a mapping", "insert"]
EDITS = st.lists(
    st.tuples(st.sampled_from(KINDS), NAMES, NAMES, st.sampled_from([b"", b"x", b"y", b"long"])), max_size=5
)
ENDINGS = st.sampled_from(["record", "record", "rollback", "undo", "checkpoint", "restore"])


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.tuples(EDITS, ENDINGS, st.integers(0, 9)), max_size=10))
def test_agrees_with_a_stack_of_pictures(cells):
    base = Path(tempfile.mkdtemp())
    history = History(base, {"a/a": "1", "b": "2", "mapped": "0000"}, budget=10**6)
    root = history.root
    try:
        pictures, steps, checkpoints = [picture(root)], [], [(history.capture(), picture(root))]
        for edits, ending, choice in cells:
            history.record()
            history.mapped = {(root / "mapped").stat().st_ino}
            for arguments in edits:
                edit(root, *arguments)
            if ending == "rollback":
                assert history.roll_back() == []
            elif ending == "restore":
                state, expected = checkpoints[choice % len(checkpoints)]
                assert history.restore(state) == []
                pictures, steps = [expected], []
            else:
                steps.append(history.record())
                pictures.append(picture(root))
            if ending == "undo":
                pictures.pop()
                assert history.undo(steps.pop()) == []
            elif ending == "checkpoint":
                checkpoints.append((history.capture(), pictures[-1]))
            assert picture(root) == pictures[-1]
            history.stored_bytes(*(state for state, _ in checkpoints))  # A sweep must cost nothing that is needed.
        while steps:
            assert history.undo(steps.pop()) == []
            assert picture(root) == pictures[len(steps)]
        history.files.forget()
        assert history.stored_bytes() == 0
    finally:
        history.files.monitor.close()
        remove_tree(base)


def test_an_empty_workspace_needs_no_store(begin):
    _, history = begin({})
    assert history.files.is_small
    assert not history.files.has_changes(history.roots)
    assert not history.chunks.folder.exists()


def test_undo_keeps_and_names_what_was_written_later(begin):
    root, history = begin({"both": "0"})
    for path in ("out/cell", "both"):
        Folder(root).write(path, "1")
    step = history.record()
    for path in ("out/host", "both"):
        Folder(root).write(path, "2")
    assert history.undo(step) == [
        "Could not restore 'both' (left as it is, since it was changed again after the cell)."
    ]
    assert (set(picture(root)), (root / "both").read_text()) == ({"out", "out/host", "both"}, "2")


def test_a_databases_files_go_back_together_or_not_at_all(begin):
    root, history = begin({"db": "0", "db-wal": "0"})
    for path in ("db", "db-wal"):
        (root / path).write_text("cell")
    step = history.record()
    (root / "db-wal").write_text("command")
    assert "'db', 'db-wal'" in history.undo(step)[0]
    assert (root / "db").read_text() == "cell"


@pytest.mark.parametrize("large", ["db", "db-wal"])
def test_a_database_stays_whole_if_one_of_its_files_has_no_copy(begin, large):
    root, history = begin({"db": "0", "db-wal": "0", large: "0" * 5000})
    (root / "db").write_text("closed")
    (root / "db-wal").unlink()
    assert history.roll_back() == ["Could not restore 'db', 'db-wal' (past the size budget for copies)."]
    assert {path.name: path.read_text() for path in root.iterdir()} == {"db": "closed"}


def test_a_file_with_no_copy_is_not_removed_from_the_folder_that_it_was_moved_to(begin, tmp_path):
    root, history = begin({"large": "x" * 5000})
    (other := tmp_path / "other").mkdir()
    history.roots[files.TEMPORARY] = Root(other)
    history.record()
    shutil.copy(root / "large", other)
    (root / "large").unlink()
    assert "'$TMPDIR/large' (left in place" in history.roll_back()[0]
    assert (other / "large").exists()


def test_a_file_that_a_running_process_writes_is_left_and_named(begin):
    root, history = begin({})
    Folder(root).write("logs/log", "line")
    history.written = {(root / "logs/log").stat().st_ino}
    assert "a running process has it open" in history.roll_back()[0]
    assert (root / "logs/log").read_text() == "line"


def test_small_files_win_the_budget_and_a_moved_large_one_comes_back(begin):
    root, history = begin({"large": "x" * 999, "huge": "x" * 5000})
    (root / "small").write_text("small")
    history.record()
    assert history.stored_bytes() < 100
    (root / "huge").rename(root / "moved")
    (root / "small").unlink()
    (root / "large").write_text("new")
    assert history.roll_back() == ["Could not restore 'large' (past the size budget for copies)."]
    assert {path.name: path.stat().st_size for path in root.iterdir()} == {"small": 5, "large": 3, "huge": 5000}


def test_earlier_versions_keep_to_the_budget_too(begin):
    root, history = begin({"a": "0" * 600})
    steps = [(root / "a").write_text(str(number) * 600) and history.record() for number in (1, 2, 3)]
    assert history.stored_bytes() < 1400
    assert (history.undo(steps.pop()), (root / "a").read_text()[0]) == ([], "2")
    assert "past the size budget" in history.undo(steps.pop())[0]


def test_links_and_fifos_in_a_files_place_are_replaced(begin, tmp_path):
    root, history = begin({"d/f": "1", "g": "2"})
    before = picture(root)
    (root / "d").rename(tmp_path / "outside")
    (tmp_path / "outside/f").write_text("outside")
    (root / "d").symlink_to(tmp_path / "outside")
    (root / "g").unlink()
    os.mkfifo(root / "g")
    assert history.undo(history.record()) == []
    assert picture(root) == before
    assert (tmp_path / "outside/f").read_text() == "outside"


def test_stale_bytecode_goes(begin):
    root, history = begin({"m.py": "x = 1"})
    (root / "m.py").write_text("x = 2")
    step = history.record()
    py_compile.compile(root / "m.py", root / "__pycache__/m.cpython-312.pyc")
    history.record()
    assert history.undo(step) == []
    assert os.listdir(root / "__pycache__") == []


def test_past_the_entry_limit(begin, monkeypatch):
    monkeypatch.setattr(files, "MAX_TRACKED_ENTRIES", 10)
    root, history = begin({"kept": "1"})
    for number in range(30):
        Folder(root).write(f"many/{number}", "x")
    assert history.roll_back() == []
    assert os.listdir(root) == ["kept"]
    for number in range(30):
        Folder(root).write(f"many/{number}", "x")
    history.record()
    assert "'many' (not fully tracked" in history.roll_back()[0]
    assert len(os.listdir(root / "many")) == 30


def test_a_folder_is_copied_whole(begin, tmp_path):
    root, _ = begin({".git/d/f": "123", "empty": "", "not UTF-8 \udcff": "x"})
    (root / "link").symlink_to("../chunks")
    (root / "same").hardlink_to(root / ".git/d/f")
    (root / ".git/d/f").chmod(0o500)
    os.mkfifo(root / "fifo")
    copy_folder(root, tmp_path / "target")
    assert picture(tmp_path / "target") == picture(root)


def test_a_capture_has_a_limit(begin, monkeypatch):
    monkeypatch.setattr(files, "MAX_CAPTURED_BYTES", 2)
    with pytest.raises(LimitError, match="3 bytes"):
        begin({"a": "123"})[1].capture()


def test_a_sparse_file_stays_sparse(begin):
    root, history = begin({})
    with open(root / "sparse", "wb") as file:
        for position in range(0, 2**30, 2**27):
            os.pwrite(file.fileno(), b"x", position)
        file.truncate(2**30)
    state = history.capture()
    assert history.stored_bytes(state) < 2**20
    for change in (lambda path: path.unlink(), lambda path: path.write_bytes(b"y" * 2**23)):
        change(root / "sparse")
        assert history.restore(state) == []
        assert (root / "sparse").stat().st_blocks * 512 < 2**20
        with open(root / "sparse", "rb") as file:
            assert (os.pread(file.fileno(), 3, 2**27 - 1), file.read(2), file.seek(0, 2)) == (b"\0x\0", b"x\0", 2**30)


def test_a_file_that_grows_or_changes_in_one_place_costs_only_that(begin):
    root, history = begin({"large": os.urandom(20 * 2**20), "log": ""}, budget=0)
    states = [history.capture()]
    before = history.stored_bytes(*states)
    with open(root / "large", "r+b") as large, open(root / "log", "ab", 0) as log:
        os.pwrite(large.fileno(), b"changed", 10 * 2**20)
        for _ in range(50):
            log.write(os.urandom(10_000))
            states.append(history.capture())
    assert history.stored_bytes(*states) - before < 5 * 2**20


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("has_room_again", [False, True])
def test_a_copy_that_met_a_full_disk_is_made_once_there_is_room(begin, monkeypatch, has_room_again):
    monkeypatch.setattr(chunks, "drafted", no_space)
    root, history = begin({"a": b"old"})
    if has_room_again:
        monkeypatch.undo()
    history.record()
    (root / "a").write_bytes(b"newer")
    assert ("the disk was full" in " ".join(history.roll_back())) != has_room_again
    assert (root / "a").read_bytes() == (b"old" if has_room_again else b"newer")


def test_with_no_room_a_restore_changes_nothing_and_a_rollback_tears_no_file(begin, monkeypatch):
    root, history = begin({"a": "long and old", "b": "old"})
    state = history.capture()
    (root / "a").write_text("new")
    (root / "b").unlink()
    expected = picture(root)
    monkeypatch.setattr(restoration, "reserve", no_space)
    with pytest.raises(StateError, match="No space"):
        history.restore(state)
    assert picture(root) == expected
    assert history.roll_back() == ["Could not restore 'a' (No space left on device)."]
    assert [(root / name).read_text() for name in "ab"] == ["new", "old"]
