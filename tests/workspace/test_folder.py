import os
import resource
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from kernelexec.errors import LimitError, PathError, WorkspaceError, WorkspaceFileNotFoundError
from kernelexec.workspace import MAX_FILE_BYTES
from kernelexec.workspace.names import mime_type


@pytest.fixture(autouse=True, params=["native", "portable"])
def way_of_opening(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr("kernelexec.workspace.folder.CAN_PIN", False)


def test_write_read_list_remove(folder):
    folder.write(Path("b/c/é.CSV"), "é\r\n")
    folder.write("./b/../a", b"\0")
    assert folder.read("b/c/é.CSV") == "é\r\n".encode()
    assert [(file.path, file.size, file.mime_type) for file in folder.list()] == [
        ("a", 1, "application/octet-stream"),
        ("b/c/é.CSV", 4, "text/csv"),
    ]
    for path in ("a", "a", "missing/a"):
        folder.remove(path)
    with pytest.raises(WorkspaceFileNotFoundError, match="'a'"):
        folder.read("a")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/absolute", "is absolute"),
        ("a/../../b", "leaves"),
        ("", "empty"),
        ("a\0", "NUL"),
        ("a/", "directory"),
        (".", "directory"),
        pytest.param("x" * 256, "255", id="long name"),
        pytest.param("x/" * 3000 + "x", "4096", id="long path"),
        pytest.param("\ud800", "character", id="surrogate"),
        (b"a", "bytes"),
        (None, "NoneType"),
    ],
)
def test_bad_paths_name_their_cause(folder, root, path, cause):
    for method in (folder.read, folder.open_read, folder.create, folder.remove):
        with pytest.raises(PathError, match=cause):
            method(path)
    for method, content in ((folder.write, b""), (folder.check_write, 0)):
        with pytest.raises(PathError, match=cause):
            method(path, content)
    assert os.listdir(root) == []


def test_check_write_finds_what_write_would_and_changes_nothing(folder, root):
    folder.write("dir/file", "")
    folder.check_write("new/file", 1)
    for path, data in [("dir", ""), ("dir/file/x", ""), ("new/x", 3), ("new/x", "\udc80")]:
        with pytest.raises(WorkspaceError, match=path):
            folder.write(path, data)
    for path in ("dir", "dir/file/x"):
        with pytest.raises(WorkspaceError, match=path):
            folder.check_write(path, 0)
    assert os.listdir(root) == ["dir"]


def test_links_that_stay_inside_can_be_read_but_not_written(folder, root):
    folder.write("data/v2/file", "x")
    (root / "data/latest").symlink_to("../data/./v2/")
    (root / "link").symlink_to("data/latest/file")
    assert folder.read("link") == b"x"
    for path in ("link", "data/latest/file"):
        with pytest.raises(PathError, match="link"):
            folder.write(path, "y")
    folder.remove("link")
    assert folder.read("data/v2/file") == b"x"


@pytest.mark.parametrize("path", ["relative/secret", "absolute/secret", "file", "loop", "fifo", "here"])
def test_only_regular_files_inside_are_reached(folder, root, outside, path):
    links = {"relative": "../outside", "absolute": outside, "file": "../outside/secret", "loop": "loop", "here": "."}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "fifo")
    with pytest.raises(PathError, match=path):
        folder.read(path)
    with pytest.raises(PathError, match=path):
        folder.write(path, "overwritten")
    with pytest.raises(WorkspaceError, match=path):
        folder.create(path)
    assert [file.path for file in folder.list()] == sorted([*links, "fifo"])


def test_a_link_in_place_of_the_root_is_refused(folder, root, outside):
    root.rmdir()
    root.symlink_to(outside)
    with pytest.raises(PathError):
        folder.read("secret")
    assert folder.list() == []


def test_a_directory_swapped_for_a_link_meanwhile_leads_nowhere(folder, root, outside):
    folder.write("real/secret", "ok")
    (root / "link").symlink_to("../outside")
    done = threading.Event()

    def swap():
        while not done.is_set():
            for name in ("real", "link"):
                os.rename(root / name, root / "moving")
                os.rename(root / "moving", root / name)

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        for _ in range(500):
            with suppress(WorkspaceError):
                assert folder.read("moving/secret") == b"ok"
            assert all(file.size <= 2 for file in folder.list())
    finally:
        done.set()
        thread.join()


def test_write_keeps_the_mode_and_loses_nothing_when_it_fails(folder, root):
    folder.write("run.sh", "first")
    (root / "run.sh").chmod(0o750)
    folder.write("run.sh", "second")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(WorkspaceError, match="too large"):
            folder.write("run.sh", bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(root) == ["run.sh"]
    assert (folder.read("run.sh"), (root / "run.sh").stat().st_mode & 0o777) == (b"second", 0o750)


def test_only_streams_may_pass_the_size_limit(folder):
    with folder.create("dir/sparse") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(LimitError, match="sparse"):
        folder.read("dir/sparse")
    with folder.open_read("dir/sparse") as file:
        assert file.read(2) == b"\0\0"
    with pytest.raises(WorkspaceError, match="exists"):
        folder.create("dir/sparse")


def test_a_name_that_is_not_utf8_is_usable_as_listed(folder, root):
    folder.write(os.fsdecode(b"\xff" * 100 + b"/caf\xe9.txt"), "raw")
    folder.write(r"literal\xe9", "literal")
    assert (root / r"literal\xe9").exists()
    assert [folder.read(file.path) for file in folder.list()] == [b"raw", b"literal"]
    assert r"caf\\xe9.txt" in folder.list()[0].model_dump_json()


def test_write_makes_a_deleted_root_again(folder, root):
    root.rmdir()
    assert folder.list() == []
    folder.write("a", "x")
    assert folder.read("a") == b"x"


def test_listing_refuses_past_its_limit(folder, monkeypatch):
    monkeypatch.setattr("kernelexec.workspace.folder.MAX_LISTED_ENTRIES", 2)
    folder.write("a/b", "")
    assert len(folder.list()) == 1
    folder.write("a/c", "")
    with pytest.raises(LimitError, match="more than 2"):
        folder.list()


def test_mime_types():
    assert [mime_type(name) for name in ("a.PNG", "a.parquet", "a.csv.gz", "a.png/b", "data:text/html,a")] == [
        "image/png",
        "application/vnd.apache.parquet",
        "application/gzip",
        "application/octet-stream",
        "application/octet-stream",
    ]


def test_a_list_that_would_lack_deep_files_is_refused(folder):
    deep = folder.root.joinpath(*["d"] * 64)
    deep.mkdir(parents=True)
    (deep / "a").touch()
    assert len(folder.list()) == 1
    (deep / "d").mkdir()
    with pytest.raises(LimitError, match="64 levels"):
        folder.list()
