import os

import pytest

from kernelexec.workspace import Folder, Tracker, remove_tree


@pytest.fixture(autouse=True)
def no_descriptor_leaks():
    before = len(os.listdir("/dev/fd"))
    yield
    assert len(os.listdir("/dev/fd")) <= before


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def outside(tmp_path):
    """A neighbour of the root, which must come through every test unchanged."""
    path = tmp_path / "outside"
    path.mkdir(0o750)
    (path / "secret").write_text("secret")
    yield path
    assert {file.name: file.read_text() for file in path.iterdir()} == {"secret": "secret"}
    assert path.stat().st_mode & 0o777 == 0o750


@pytest.fixture
def folder(root):
    return Folder(root)


@pytest.fixture
def tracker(folder):
    tracker = Tracker(folder)
    tracker.refresh()
    return tracker


@pytest.fixture
def deep_tree(root):
    """Deeper than the recursion limit and longer than PATH_MAX."""
    fd = os.open(root, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("deep", dir_fd=fd)
        fd, parent = os.open("deep", os.O_RDONLY, dir_fd=fd), fd
        os.close(parent)
    os.close(fd)
    yield
    remove_tree(root)
