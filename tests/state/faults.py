"""A host that meets a fault at one step of an operation on the store. `test_faults.py` runs it."""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

from kernelexec import BuiltInCodeExecutor, KernelExecError
from soak import disk

LOOK = "import os; print(version, {open(name).read()[:3] for name in ('a', 'd/b', 'large')}, sorted(os.listdir()))"
BEFORE, AFTER = "old {'old'} ['a', 'd', 'large', 'old']\n", "new {'new'} ['a', 'd', 'large', 'new']\n"
_CHANGES = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.truncate"}
_armed = []


def prepare(executor):
    """Leaves a session in the state `AFTER`, with a checkpoint of `BEFORE`."""
    session = executor.session("s")
    for version, size in (("old", 200_000), ("new", 100_000)):
        session.run(
            f"import os, shutil; version = {version!r}; data = os.urandom(100_000); shutil.rmtree('d', True)\n"
            "for name in os.listdir(): os.remove(name)\n"
            "os.mkdir('d')\n"
            "for name in ('a', 'd/b', version): open(name, 'w').write(version)\n"
            f"open('large', 'w').write(version * {size})"
        )
        session.checkpoint(version)
    session.drop_checkpoint("new")
    session.hibernate()


def operate(executor, operation, step, fault):
    """Returns whether the operation had that many steps. A step is a call of the store's that changes the disk."""
    session = executor.session("s")
    if operation == "save":
        session.run("data = os.urandom(100_000); saved = True")
    _armed[:] = [step, fault]
    try:
        {
            "save": session.hibernate,
            "restore": lambda: session.restore("old"),
            "fork": lambda: session.fork("fork", at="old"),
            "delete": lambda: executor.manager.delete("s"),
        }[operation]()
        return not _armed
    finally:
        _armed.clear()


def _count(event, arguments):
    if _armed and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        frame = sys._getframe()
        while frame and "/kernelexec/state/" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            _armed[0] -= 1
            if _armed[0] < 0:
                fault = _armed[1]
                _armed.clear()
                fault()


def kill(state, operation, step):
    executor = BuiltInCodeExecutor(state_dir=state, preload=[])
    operate(executor, operation, int(step), lambda: os.kill(os.getpid(), signal.SIGKILL))


def fill(prepared, operation, results):
    """Tries each step in turn on a small file system, and copies out what is there after each."""
    Path(results, "disk").mkdir()
    with (
        disk.mounted(Path(results, "disk"), 16) as small,
        BuiltInCodeExecutor(state_dir=small.store.path, preload=[]) as executor,
    ):
        for step in range(1000):
            shutil.copytree(prepared, small.store.path, dirs_exist_ok=True)
            with contextlib.ExitStack() as full:
                try:
                    if not operate(executor, operation, step, lambda: full.enter_context(small.filled(0))):
                        return
                    outcome = "done"
                except KernelExecError as error:
                    outcome = "unfinished" if "finishes the restore" in str(error) else "refused"
            for each in executor.manager.sessions():
                executor.session(each.session_id).hibernate()
            shutil.copytree(small.store.path, Path(results, f"{step} {outcome}"))
            shutil.rmtree(small.store.path / "sessions")


if __name__ == "__main__":
    sys.addaudithook(_count)
    {"kill": kill, "fill": fill}[sys.argv[1]](*sys.argv[2:])
