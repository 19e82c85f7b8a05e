"""Checkpoints and branches of a session that holds one large DataFrame."""

import itertools
import time
from collections.abc import Callable
from statistics import median

from benchmarks.engines import stock
from benchmarks.measuring import descendants, expect, milliseconds, private_megabytes, settle
from benchmarks.report import Figures, print_table
from benchmarks.state import STATE
from kernelexec import BuiltInCodeExecutor, Session

ROUNDS = 7
SOME, MANY = 32, 256
PAUSE_SECONDS = 0.3


def main() -> None:
    for megabytes in (200, 1024):
        with BuiltInCodeExecutor(max_memory=4096, timeout=300) as executor:
            executor.manager.warm_up()
            session = executor.session("trunk")
            expect(session.run(STATE.format(megabytes=megabytes)).status, "ok")
            baseline, figures = _times(session)
            figures |= _crowd(session, MANY if megabytes > 1000 else SOME)
        print_table(f"{megabytes} MB of state", {"baseline": baseline, "default": figures})


def _times(session: Session) -> tuple[Figures, Figures]:
    """The baseline for a branch is a stock kernel's start, and that for a restore is an undo."""
    numbers = itertools.count()

    def start_stock() -> float:
        with stock() as new_session:
            return milliseconds(lambda: expect(new_session()("1").text, "1"))

    def branch(at: str | None) -> float:
        began = time.perf_counter()
        with session.fork(f"one {next(numbers)}", at=at) as fork:
            _check(fork)
            return 1000 * (time.perf_counter() - began)

    def go_back(way: str) -> float:
        session.run("version = 2")
        time.sleep(PAUSE_SECONDS)
        back = milliseconds(session.undo) if way == "undo" else milliseconds(lambda: session.restore("loaded"))
        return back + milliseconds(lambda: _check(session))

    making = milliseconds(lambda: session.checkpoint("loaded"))
    measures: list[Callable[[], float]] = [
        start_stock,
        lambda: branch(None),
        lambda: branch("loaded"),
        lambda: go_back("undo"),
        lambda: go_back(""),
    ]
    samples: list[list[float]] = [[] for _ in measures]
    for _ in range(ROUNDS):
        for taken, measure in zip(samples, measures, strict=True):
            time.sleep(PAUSE_SECONDS)
            taken.append(measure())
    started, of_now, of_checkpoint, undone, restored = map(median, samples)
    rows = {
        "one branch, to its first result (ms)": (started, of_now),
        "the same, at a checkpoint (ms)": (started, of_checkpoint),
        "restore, until the next cell has answered (ms)": (undone, restored),
    }
    ours = {name: row[1] for name, row in rows.items()} | {"making the checkpoint (ms)": making}
    return {name: row[0] for name, row in rows.items()}, ours


def _crowd(session: Session, count: int) -> Figures:
    settle()
    before, forks = private_megabytes(descendants()), list[Session]()
    making = milliseconds(lambda: forks.extend(session.fork_many([f"many {number}" for number in range(count)])))
    settle()
    memory = private_megabytes(descendants()) - before
    for number, fork in enumerate(forks):
        expect(fork.run(f"mine = {number}").status, "ok")
    for number, fork in enumerate(forks):
        expect(fork.run("print(mine, len(frame) > 0)").output, f"{number} True\n")
    return {
        "live branches, each answering with its own value": count,
        "making them in one call, per branch (ms)": making / count,
        "memory for each before it writes (MB)": memory / count,
    }


def _check(session: Session) -> None:
    expect(session.run("version").output, "1\n")
