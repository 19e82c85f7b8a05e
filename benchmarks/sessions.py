"""Starting sessions, small calls and memory."""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.engines import ENGINES, NewSession, Run
from benchmarks.measuring import descendants_megabytes, expect, milliseconds
from benchmarks.report import Figures, print_table

CHART = "import pandas as pd\npd.DataFrame({'x': list('abcde'), 'y': [3, 1, 4, 1, 5]}).plot.bar(x='x');"
SESSIONS = 9
CALLS = 500
BURST = 32
SECONDS_APART = 0.5
SECONDS_TO_WARM = 4


def main() -> None:
    print_table("Sessions", {name: _measure(name) for name in ENGINES})


def _measure(name: str) -> Figures:
    with ENGINES[name]() as new_session:
        run = new_session()
        _draw(run)
        time.sleep(SECONDS_TO_WARM)
        figures = {"new session to first result (ms)": _arrivals(new_session, _add)}
        before = descendants_megabytes()
        figures["new session to first pandas chart (ms)"] = _arrivals(new_session, _draw)
        figures["private memory per session after a chart (MB)"] = (descendants_megabytes() - before) / SESSIONS
        run = new_session()
        figures["one small call, back to back (ms)"] = small_call(run)
        with ThreadPoolExecutor(BURST) as pool:
            burst = milliseconds(lambda: list(pool.map(lambda _: _add(new_session()), range(BURST))))
        figures[f"burst of {BURST} new sessions, to the last result (ms)"] = burst
    figures["cold process: import to first result (ms)"] = median(_cold_start(name) for _ in range(5))
    return figures


def small_call(run: Run) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        _add(run)
    return 1000 * (time.perf_counter() - began) / CALLS


def _add(run: Run) -> None:
    expect(run("1 + 1").text, "2")


def _draw(run: Run) -> None:
    expect(run(CHART).images, 1)


def _arrivals(new_session: NewSession, first_cell: Callable[[Run], None]) -> float:
    times = []
    for _ in range(SESSIONS):
        times.append(milliseconds(lambda: first_cell(new_session())))
        time.sleep(SECONDS_APART)
    return median(times)


def _cold_start(name: str) -> float:
    command = [sys.executable, "-m", "benchmarks.cold", name]
    return float(subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, check=True).stdout)
