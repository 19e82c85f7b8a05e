"""A host that meets a fault at one step of an operation on the store. `test_faults.py` runs it."""

import contextlib
import itertools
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
_at_each_step = []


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


def operate(executor, operation, before_step):
    """Calls `before_step` with the number of each step, which is a call of the store's that changes the disk."""
    session = executor.session("s")
    if operation == "save":
        session.run("data = os.urandom(100_000); saved = True")
    numbers = itertools.count()
    _at_each_step.append(lambda: before_step(next(numbers)))
    try:
        {
            "save": session.hibernate,
            "restore": lambda: session.restore("old"),
            "fork": lambda: session.fork("fork", at="old"),
            "delete": lambda: executor.manager.delete("s"),
        }[operation]()
    finally:
        _at_each_step.clear()


def _watch(event, arguments):
    if _at_each_step and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        frame = sys._getframe()
        while frame and "/kernelexec/state/" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            _at_each_step[0]()


def stop(state, operation):
    """Stops before each step, with all its threads, so that the disk is as a kill would leave it."""
    with BuiltInCodeExecutor(state_dir=state, preload=[]) as executor:
        operate(executor, operation, lambda _: signal.raise_signal(signal.SIGSTOP))


def fill(prepared, operation, results):
    """Tries each step in turn on a small file system, and copies out what is there after each."""

    def fill_at_the_step(number):
        if number == step:
            filled.append(step)
            full.enter_context(small.filled(0))

    filled = []
    Path(results, "disk").mkdir()
    with (
        disk.mounted(Path(results, "disk"), 16) as small,
        BuiltInCodeExecutor(state_dir=small.store.path, preload=[]) as executor,
    ):
        for step in range(1000):
            shutil.copytree(prepared, small.store.path, dirs_exist_ok=True)
            with contextlib.ExitStack() as full:
                try:
                    operate(executor, operation, fill_at_the_step)
                    if step not in filled:
                        return
                    outcome = "done"
                except KernelExecError as error:
                    outcome = "unfinished" if "finishes the restore" in str(error) else "refused"
            for each in executor.manager.sessions():
                executor.session(each.session_id).hibernate()
            shutil.copytree(small.store.path, Path(results, f"{step} {outcome}"))
            shutil.rmtree(small.store.path / "sessions")


if __name__ == "__main__":
    sys.addaudithook(_watch)
    {"stop": stop, "fill": fill}[sys.argv[1]](*sys.argv[2:])
