"""Sessions on a Ray cluster of three nodes, against a stock local kernel. Run it under `scripts/with-cluster`."""

import contextlib
import functools
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from benchmarks import waiting
from benchmarks.calls import small_calls
from benchmarks.engines import BASELINE, NewSession, Run, ours, stock
from benchmarks.measuring import expect, milliseconds
from benchmarks.report import Figures, by_column, print_table
from kernelexec import RayCodeExecutor

FEW, MANY = 20, 200
CALLS = 600
THREADS = 20
SECONDS_TO_SETTLE = 3


def main() -> None:
    if not os.environ.get("KERNELEXEC_TEST_CLUSTER"):
        print("\nRay was not measured: run this under scripts/with-cluster.")
        return
    with contextlib.ExitStack() as engines:
        new_stock = engines.enter_context(stock())
        new_plain = engines.enter_context(ours("RayCodeExecutor", namespace=uuid.uuid4().hex, undo_depth=0)())
        new_default = engines.enter_context(ours("RayCodeExecutor", namespace=uuid.uuid4().hex)())
        runs = {BASELINE: new_stock(), "Ray, undo_depth=0": new_plain(), "Ray": new_default()}
        for run in runs.values():
            run("1")
        time.sleep(SECONDS_TO_SETTLE)
        columns = small_calls(runs)
        columns["Ray"] |= _crowd(new_default)
        columns["Ray, undo_depth=0"] |= _crowd(new_plain)
    print_table("Cluster", columns)
    with waiting.in_folder_with_trips(), RayCodeExecutor(namespace=uuid.uuid4().hex) as executor:
        executor.manager.warm_up()
        row = waiting.time_chats({BASELINE: waiting.stock, "Ray": functools.partial(waiting.blocking, executor)})
    print_table("A session's calls (ms)", by_column({"Eight pandas cells, 100 ms apart": row}))


def _crowd(new_session: NewSession) -> Figures:
    runs: list[Run] = []

    def start(number: int) -> Run:
        run = new_session()
        run(f"mine = {number}")
        return run

    def grow_to(count: int) -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            runs.extend(list(pool.map(start, range(len(runs), count))))

    def ask(number: int) -> float:
        return milliseconds(lambda: expect(runs[number]("mine").text, str(number)))

    def in_rotation() -> float:
        time.sleep(SECONDS_TO_SETTLE)
        return median(ask(call % len(runs)) for call in range(CALLS))

    grow_to(FEW)
    among_few, memory_of_few = in_rotation(), _megabytes()
    starting = milliseconds(lambda: grow_to(MANY))
    among_many, memory_of_many = in_rotation(), _megabytes()
    return {
        f"a checked call to each in turn, among {FEW} sessions (ms)": among_few,
        f"a checked call to each in turn, among {MANY} sessions (ms)": among_many,
        f"each further session, started {THREADS} at a time (ms)": starting / (MANY - FEW),
        "memory of each further session (MB)": (memory_of_many - memory_of_few) / (MANY - FEW),
    }


def _megabytes() -> float:
    """Of every process in the cluster's namespace, with a page counted once however many share it."""
    total = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20
