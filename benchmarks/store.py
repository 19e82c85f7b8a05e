"""What keeping state costs beside a large one, over many turns, and for many uploads."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.measuring import expect, family, milliseconds, settle
from benchmarks.report import Figures, print_table
from kernelexec import BuiltInCodeExecutor, Session

STATE = "import numpy as np, pandas as pd; frame = pd.DataFrame(np.random.rand(2**24, 8)); turn = 0"
ROUNDS = 7
_SECONDS_FOR_AN_AUTOSAVE = 3.5


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        BuiltInCodeExecutor(max_memory=4096, timeout=300, state_dir=Path(folder, "state")) as executor,
    ):
        executor.manager.warm_up()
        session = executor.session("s")
        session.run(STATE)
        first = milliseconds(partial(session.checkpoint, "first"))
        sizes = _sizes(executor, session, Path(folder, "state"))
        rounds = [_times(executor, session, Path(folder, "plain")) for _ in range(ROUNDS)]
    # A virtual machine can be several times slower on the first use of a page, which the quickest round is spared.
    for title, average in (("median", median), ("quickest", min)):
        times = {name: average(each[name] for each in rounds) for name in rounds[0]}
        write, read = times.pop("write"), times.pop("read")
        times |= {"first checkpoint, once (ms)": first} if average is median else {}
        plain = {name: read if name.startswith("wake") else write for name in times}
        print_table(f"1 GB of state, {title} of {ROUNDS}", {"plain file": plain, "default": times})
    print_table("Disk, and many files", {"default": sizes | _many_checkpoints() | _many_uploads()})


def _sizes(executor: BuiltInCodeExecutor, session: Session, state: Path) -> Figures:
    before = _megabytes_written()
    for _ in range(5):
        session.run("turn += 1")
        time.sleep(_SECONDS_FOR_AN_AUTOSAVE)
    written, before = _megabytes_written() - before, _megabytes_in(state)
    session.run("turn += 1")
    session.checkpoint("second")
    session.fork("fork", at="second")
    grown = _megabytes_in(state) - before
    executor.manager.delete("fork")
    session.drop_checkpoint("second")
    return {
        "written for five small cells beside 1 GB (MB)": written,
        "disk for a second checkpoint of 1 GB and a fork of it (MB)": grown,
    }


def _times(executor: BuiltInCodeExecutor, session: Session, plain: Path) -> Figures:
    def timed(action: Callable[[], object]) -> float:
        settle()
        return milliseconds(action)

    def write() -> None:
        with plain.open("wb") as file:
            content.tofile(file)
            os.fsync(file.fileno())

    content = np.random.default_rng(0).random(2**27)
    times = {"write": timed(write)}
    session.run("turn += 1")
    times["a further checkpoint (ms)"] = timed(partial(session.checkpoint, "further"))
    times["a fork of it (ms)"] = timed(partial(session.fork, "fork", at="further"))
    executor.manager.delete("fork")
    session.drop_checkpoint("further")
    turn = session.run("turn += 1; turn").output
    times["hibernate after a small cell (ms)"] = timed(session.hibernate)
    times["read"] = timed(lambda: np.fromfile(plain))
    times["wake, until a cell has answered (ms)"] = timed(lambda: expect(session.run("turn").output, turn))
    plain.unlink()
    return times


def _many_checkpoints() -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory() as folder, BuiltInCodeExecutor(state_dir=folder) as executor:
        session = executor.session("s")
        for turn in range(1, 321):
            session.run(f"import os; turn = {turn}; print(os.urandom(9_400).hex())")
            session.checkpoint(str(turn))
            if turn in (80, 160, 320):
                figures[f"disk after {turn} turns, each with 19 kB of output and a checkpoint (MB)"] = _megabytes_in(
                    folder
                )
    return figures


def _many_uploads() -> Figures:
    with BuiltInCodeExecutor() as executor:
        session = executor.session("s")
        session.run("pass")
        settle()
        times = [milliseconds(partial(session.write_file, f"in/{n}.csv", "a,b\n" * 250)) for n in range(5000)]
    return {
        "one of the first 100 uploads (ms)": median(times[:100]),
        "one of the last of 5,000 (ms)": median(times[-100:]),
    }


def _megabytes_written() -> float:
    """All that the host and its kernels have written to any file or pipe, with their children that have ended."""
    total = 0
    for process in family():
        with contextlib.suppress(psutil.Error):
            total += process.io_counters().write_chars
    return total / 2**20


def _megabytes_in(folder: str | Path) -> float:
    """A file with several names counts once."""
    return sum({(each := path.lstat()).st_ino: each.st_blocks for path in Path(folder).rglob("*")}.values()) / 2048
