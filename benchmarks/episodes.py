"""Episodes as people who train agents count them: fork at a checkpoint, run five cells, close."""

import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chats import CHATS, UPLOAD
from benchmarks.measuring import expect, settle
from benchmarks.report import by_column, print_table
from benchmarks.waiting import in_folder_with_trips, stock
from kernelexec import BuiltInCodeExecutor

LOAD, *CELLS = CHATS["speed"][:6]
SECONDS = 8
CORES = os.cpu_count() or 1


def main() -> None:
    with in_folder_with_trips():
        row = {"stock": _rate(_from_the_start), "default": _rate_of_forks()}
    print_table("Episodes", by_column({"a second for each core": row}))


def _rate_of_forks() -> float:
    def episode() -> None:
        with trunk.fork(uuid.uuid4().hex, at="loaded") as fork:
            expect([fork.run(cell).error for cell in CELLS], [None] * len(CELLS))

    with BuiltInCodeExecutor() as executor:
        executor.manager.warm_up()
        trunk = executor.session("trunk")
        expect(trunk.run(LOAD, input_files={UPLOAD: Path(UPLOAD).read_bytes()}).error, None)
        trunk.checkpoint("loaded")
        return _rate(episode)


def _from_the_start() -> None:
    with stock() as run:
        for cell in (LOAD, *CELLS):
            run(cell)


def _rate(episode: Callable[[], None]) -> float:
    def repeat(_: int) -> int:
        count = 0
        while time.monotonic() < began + SECONDS:
            episode()
            count += 1
        return count

    episode()
    settle()
    began = time.monotonic()
    with ThreadPoolExecutor(2 * CORES) as pool:
        return sum(pool.map(repeat, range(2 * CORES))) / (time.monotonic() - began) / CORES
