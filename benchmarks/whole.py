"""Whole analyses from a new session to the last result, beside a stock kernel and a process that is already warm."""

import contextlib
import io
import tempfile
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import matplotlib
import matplotlib.pyplot as plt

from benchmarks import engines
from benchmarks.analyses import ANALYSES, upload_for, write_data
from benchmarks.measuring import expect, in_turns, milliseconds, settle
from benchmarks.report import by_column, print_table
from kernelexec import BuiltInCodeExecutor

ROUNDS = 3
IMPORTS = ("seaborn", "sklearn.ensemble", "scipy.stats")


def main() -> None:
    matplotlib.use("agg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), BuiltInCodeExecutor() as executor:
        write_data(Path(folder))
        executor.manager.warm_up()
        rows = {}
        for name, cells in ANALYSES.items():
            _in_this_process(cells)
            ways: dict[str, Callable[[list[str]], float]] = {
                engines.BASELINE: _stock,
                "default": partial(_ours, executor, uploads=[upload_for(cells, Path())]),
                "warm process": _in_this_process,
            }
            rows[name] = in_turns({way: partial(measure, cells) for way, measure in ways.items()}, ROUNDS)
        ratios = {way: median(row[way] / row[engines.BASELINE] for row in rows.values()) for way in ways}
        print_table("A whole analysis (ms)", by_column(rows))
        print("\nMedian ratio to stock:", ", ".join(f"{way} {ratio:.2g}" for way, ratio in list(ratios.items())[1:]))
        rows = {}
        for module in IMPORTS:
            cells = [f"import {module}"]
            measures = {engines.BASELINE: partial(_stock, cells), "default": partial(_ours, executor, cells)}
            rows[f"`{cells[0]}`"] = in_turns(measures, ROUNDS)
        print_table("A new session and an import (ms)", by_column(rows))


def _stock(cells: list[str]) -> float:
    settle()
    with engines.stock() as new_session:
        return milliseconds(lambda: list(map(new_session(), cells)))


def _ours(executor: BuiltInCodeExecutor, cells: list[str], uploads: Sequence[Path] = ()) -> float:
    def analyse() -> None:
        for upload in uploads:
            session.write_file(upload, upload.read_bytes())
        for cell in cells:
            expect(session.run(cell).error, None)

    settle()
    with executor.session(uuid.uuid4().hex) as session:
        return milliseconds(analyse)


def _in_this_process(cells: list[str]) -> float:
    """Runs the cells and draws their charts, with every module imported before. No engine can be quicker."""

    def analyse() -> None:
        namespace: dict[str, object] = {}
        for cell in cells:
            exec(cell, namespace)
            for number in plt.get_fignums():
                plt.figure(number).savefig(io.BytesIO(), bbox_inches="tight")
            plt.close("all")

    settle()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return milliseconds(analyse)
