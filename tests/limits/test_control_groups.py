"""What becomes of the host's own control group of version 2, for which a folder stands in."""

import errno
import os
import shutil
import types
from pathlib import PosixPath

import pytest

from kernelexec.platforms.linux import fairness

NO_PROCESS = 2**22 + 1


class Group(PosixPath):
    """A path that behaves as one in cgroup2fs does."""

    def mkdir(self, **options):
        super().mkdir(**options)
        for name in ("cgroup.type", "cgroup.procs", "cgroup.subtree_control"):
            (self / name).touch()

    def rmdir(self):
        if (self / "cgroup.procs").read_text():
            raise OSError(errno.EBUSY, "it has processes")
        shutil.rmtree(self)

    def write_text(self, text):
        if self.name == "cgroup.subtree_control":
            if text == "+cpu" and (self.parent / "refuses").exists():
                raise OSError(errno.EOPNOTSUPP, "it has a controller that is not threaded")
            others = set(self.read_text().split()) - {text[1:]}
            text = " ".join(sorted(others | {text[1:]} if text[0] == "+" else others))
        return super().write_text(text)


@pytest.fixture
def host(tmp_path, monkeypatch):
    (group := Group(tmp_path / "host")).mkdir()
    (group / "cgroup.subtree_control").write_text("+pids")
    monkeypatch.setattr(fairness, "_delegated_group", lambda: group)
    monkeypatch.setattr(fairness, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(fairness, "runnable_threads", lambda process: [NO_PROCESS, NO_PROCESS + 1])
    return group


def busy(keeper):
    process = types.SimpleNamespace(pid=NO_PROCESS, identity=(NO_PROCESS, 0), threads=2)
    share = fairness.ProcessorShare(keeper)
    for _ in range(2):
        share.look(types.SimpleNamespace(running=[process], frozen=[]))
    return share


def empty(host, keeper):
    (group := host / f"kernelexec-{os.getpid()}-{keeper}").joinpath("cgroup.procs").write_text("")
    return group


def state(host):
    return (host / "cgroup.subtree_control").read_text(), [each.name for each in host.iterdir() if each.is_dir()]


def test_the_controller_is_turned_off_after_the_last_kernel(host):
    first, second = busy(1), busy(2)
    empty(host, 1)
    assert first.release() and not second.release() and state(host)[0] == "cpu pids"
    empty(host, 2)
    assert second.release() and state(host) == ("pids", [])


def test_a_controller_that_was_on_before_stays_on(host):
    (host / "cgroup.subtree_control").write_text("+cpu")
    share = busy(1)
    empty(host, 1)
    assert share.release() and state(host) == ("cpu pids", [])


def test_what_a_killed_host_left_is_undone_by_another(host):
    busy(1)
    share = busy(2)
    empty(host, 1).rename(host / f"kernelexec-{NO_PROCESS}-1")
    empty(host, 2)
    assert share.release() and state(host) == ("pids", [])


def test_nothing_is_left_if_the_controller_is_refused(host):
    (host / "refuses").touch()
    busy(1)
    assert state(host) == ("pids", [])
