"""Time and memory at a job's usual size and at ten times that."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from benchmarks.measuring import expect, family, milliseconds, private_megabytes, settle
from benchmarks.report import print_rows, rounded
from kernelexec import BuiltInCodeExecutor, Session

FACTOR = 10
ROUNDS = 3
LATER_CELLS = 5

Job = Callable[[BuiltInCodeExecutor, Session, int], None]


def _cells(executor: BuiltInCodeExecutor, session: Session, count: int) -> None:
    for number in range(count):
        expect(session.run(f"x = {number}; print(x)").output, f"{number}\n")
    expect(len(session.to_notebook().cells) >= count, True)


def _output(executor: BuiltInCodeExecutor, session: Session, lines: int) -> None:
    result = session.run(f"for line in range({lines}): print(f'{{line:99}}')")
    expect(result.stdout.split()[-1], str(lines - 1))


def _files(executor: BuiltInCodeExecutor, session: Session, count: int) -> None:
    session.run(f"for n in range({count}):\n    with open(f'{{n}}.txt', 'w') as file: file.write('x' * 1000)")
    for number in range(LATER_CELLS):
        result = session.run(f"with open('{number}.txt', 'a') as file: file.write('y')")
        expect([change.path for change in result.files], [f"{number}.txt"])
    expect(len(session.list_files()), count)


def _variables(executor: BuiltInCodeExecutor, session: Session, count: int) -> None:
    session.run(f"globals().update({{f'v{{n}}': list(range(100)) for n in range({count})}})")
    for number in range(LATER_CELLS):
        expect([change.name for change in session.run(f"v{number} = None").variables], [f"v{number}"])
    expect(len(session.variables()), count)


def _sessions(executor: BuiltInCodeExecutor, session: Session, count: int) -> None:
    for number in range(count):
        expect(executor.session(str(number)).run(f"print({number})").output, f"{number}\n")


JOBS: dict[str, tuple[Job, int]] = {
    "cells": (_cells, 30),
    "lines of output": (_output, 10_000),
    "files": (_files, 300),
    "variables": (_variables, 500),
    "sessions": (_sessions, 6),
}


def main() -> None:
    header = ["Scaling", "Time (ms)", f"At {FACTOR}x", "Ratio", "Memory (MB)", f"At {FACTOR}x", "Ratio"]
    # A fresh host for each job, which cannot reuse the memory that an earlier one freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print_rows(header, pool.map(_row, JOBS))


def _row(name: str) -> list[str]:
    job, usual = JOBS[name]
    with BuiltInCodeExecutor() as executor:
        executor.manager.warm_up()
        _measure(executor, job, usual)  # Lazy imports would count against the usual size, and flatter the ratio.
        rounds = [[_measure(executor, job, size) for size in (usual, FACTOR * usual)] for _ in range(ROUNDS)]
    by_size = list(zip(*rounds, strict=True))
    times = [median(elapsed for elapsed, _ in samples) for samples in by_size]
    # The largest, since later rounds reuse what the first one freed.
    memory = [max(megabytes for _, megabytes in samples) for samples in by_size]
    return [f"{usual:,} {name}", *_compared(*times), *_compared(*memory)]


def _measure(executor: BuiltInCodeExecutor, job: Job, size: int) -> tuple[float, float]:
    """The job's time, and the memory that the host and kernels have gained by its end."""
    session = executor.session("job")
    session.run("pass")
    before = _settled_megabytes()
    elapsed = milliseconds(lambda: job(executor, session, size))
    gained = _settled_megabytes() - before
    for each in executor.manager.sessions():
        executor.manager.delete(each.session_id)
    return elapsed, gained


def _settled_megabytes() -> float:
    settle()
    return private_megabytes(family())


def _compared(usual: float, larger: float) -> list[str]:
    return [rounded(usual), rounded(larger), f"{larger / usual:.1f}" if usual > 0 else ""]
