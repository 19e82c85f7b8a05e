import base64
import os
import shutil
import time

import pytest

from kernelexec import LimitError
from kernelexec.workspace import Changes, Tracker
from kernelexec.workspace import scan as scanning
from kernelexec.workspace import tracker as tracking


def changes_of(tracker):
    return tracker.describe(tracker.diff())


def changed(tracker):
    return {file.path: file.change for file in changes_of(tracker).files}


def fill(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (directory / str(number)).touch()


@pytest.fixture(params=["recent", "settled"])
def age(request, monkeypatch):
    """Recent files are compared by content, settled ones by status."""
    monkeypatch.setattr("kernelexec.workspace.scan.Signature.is_recent", lambda *_: request.param == "recent")


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(tracking, "MAX_TRACKED_ENTRIES", 100)
    monkeypatch.setattr(tracking, "_SHORT_SCAN_ENTRIES", 20)


def test_created_modified_deleted(folder, tracker):
    assert not tracker.diff()
    for name in ("kept", "edited", "dir/gone"):
        folder.write(name, "old")
    tracker.refresh()
    folder.write("edited", "newer")
    folder.write("a/new.txt", "")
    folder.remove("dir/gone")
    assert [tuple(file.model_dump().values()) for file in changes_of(tracker).files] == [
        ("a/new.txt", "created", 0, "text/plain", ""),
        ("dir/gone", "deleted", 0, "application/octet-stream", None),
        ("edited", "modified", 5, "application/octet-stream", base64.b64encode(b"newer").decode()),
    ]
    assert changes_of(tracker) == Changes()


def test_a_rewrite_inside_one_tick_is_seen(root, tracker, monkeypatch):
    now, signature = time.time_ns(), scanning.Signature
    monkeypatch.setattr(time, "time_ns", lambda: now)
    monkeypatch.setattr(scanning, "Signature", lambda *fields: signature(*fields)._replace(mtime_ns=now, ctime_ns=now))
    (root / "a").write_text("1")
    tracker.refresh()
    for content in "23":
        (root / "a").write_text(content)
        assert changed(tracker) == {"a": "modified"}
    assert changed(tracker) == {}


@pytest.mark.parametrize("size", [1, 2 << 20])
def test_a_rewrite_with_the_mtime_set_back_is_seen(root, tracker, size):
    (root / "a").write_bytes(bytes(size))
    status = (root / "a").stat()
    tracker.refresh()
    with open(root / "a", "r+b") as file:
        file.write(b"x")
    os.utime(root / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert changed(tracker) == {"a": "modified"}


def test_reading_linking_and_chmod_are_not_changes(root, tracker, age):
    fill(root, 3)
    tracker.refresh()
    (root / "0").read_bytes()
    (root / "1").chmod(0o700)
    os.link(root / "2", root / "twin")
    assert changed(tracker) == {"twin": "created"}


def test_clutter_is_left_out(folder, tracker):
    for path in ("a/__pycache__/x", ".git/HEAD", "node_modules/x", "any/pyvenv.cfg", "any/lib/x", "env/notes"):
        folder.write(path, "")
    assert changed(tracker) == {"env/notes": "created"}


def test_links_and_fifos_have_no_data(root, outside, tracker):
    (root / "file").symlink_to(outside / "secret")
    (root / "dir").symlink_to(outside)
    os.mkfifo(root / "fifo")
    assert {file.path: file.data for file in changes_of(tracker).files} == {
        "dir": None,
        "fifo": None,
        "file": None,
    }


def test_a_name_that_is_not_utf8(folder, tracker):
    folder.write(os.fsdecode(b"\xff"), "x")
    assert [(file.path, file.data) for file in changes_of(tracker).files] == [(r"\xff", "eA==")]


def test_inline_caps_favour_images(folder, tracker):
    for name in ("a", "b", "c", "d", "z.png"):
        folder.write(name, bytes(5 << 20))
    folder.write("big.png", bytes((5 << 20) + 1))
    files = changes_of(tracker).files
    assert [file.path for file in files if file.data is None] == ["big.png", "d"]
    assert all(file.size >= 5 << 20 for file in files)


def test_a_long_list_is_cut_and_keeps_images(root, tracker):
    assert tracker.is_small
    fill(root, 1001)
    (root / "z.png").touch()
    changes = changes_of(tracker)
    assert (len(changes.files), changes.files[-1].path) == (1000, "z.png")
    assert changes.notices == ["1,002 files changed; the list was cut short at 1,000."]
    assert not tracker.is_small


@pytest.mark.parametrize(("directories", "each"), [(1, 300), (60, 5)])
def test_a_big_tree_still_shows_results_near_the_top(root, folder, low_limits, directories, each):
    for number in range(directories):
        fill(root / f"data{number}", each)
        os.utime(root / f"data{number}", (0, 0))
    tracker = Tracker(folder)
    for cell in range(3):
        tracker.refresh()
        folder.write(f"top{cell}", "")
        folder.write(f"out/{cell}", "")
        changes = changes_of(tracker)
        assert [file.path for file in changes.files] == [f"out/{cell}", f"top{cell}"]
        assert "cut short" in changes.notices[0]


def test_crossing_the_limit_reports_nothing_false(root, tracker, low_limits):
    fill(root, 90)
    tracker.refresh()
    fill(root / "staging", 200)
    for number in range(200):
        (root / "staging" / str(number)).rename(root / f"new{number}")
    files = changed(tracker)
    assert files
    assert all(path.startswith("new") and change == "created" for path, change in files.items())
    assert changed(tracker) == {}
    for number in range(200):
        (root / f"new{number}").unlink()
    assert all(path.startswith("new") and change == "deleted" for path, change in changed(tracker).items())


def test_full_tracking_returns_when_the_tree_shrinks(root, tracker, low_limits):
    fill(root / "big", 300)
    fill(root / "kept/inner", 50)
    tracker.refresh()
    shutil.rmtree(root / "big")
    changes_of(tracker)
    tracker.refresh()
    shutil.rmtree(root / "kept")
    changes = changes_of(tracker)
    assert (len(changes.files), changes.notices) == (50, [])


def test_a_very_deep_tree(folder, tracker, deep_tree):
    folder.write("deep/a", "")
    changes = changes_of(tracker)
    assert [file.path for file in changes.files] == ["deep/a"]
    assert "nested more than 64 deep" in changes.notices[0]
    with pytest.raises(LimitError, match="64 levels"):
        folder.list()


def test_files_and_the_root_may_vanish(root, folder, tracker):
    folder.write("a", "x")
    diff = tracker.diff()
    shutil.rmtree(root)
    assert [file.data for file in tracker.describe(diff).files] == [None]
    assert changed(tracker) == {"a": "deleted"}
