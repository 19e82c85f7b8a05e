"""Small calls in sessions that have done real work: loaded libraries, made many objects, or written many files."""

import contextlib
import tempfile
import time
from functools import partial

from benchmarks import engines
from benchmarks.calls import add, batches_in_turns, small_call
from benchmarks.engines import BASELINE, Run
from benchmarks.measuring import cpu_seconds, family, in_turns, milliseconds, settle
from benchmarks.probe import CHART
from benchmarks.report import by_column, print_table

_FRAME = "import numpy as np, pandas as pd; frame = pd.DataFrame(np.random.rand(20_000, 5), columns=list('abcde'))\n"
STATES = {
    "first session, after a chart": CHART,
    "after scikit-learn": _FRAME
    + "from sklearn.ensemble import HistGradientBoostingRegressor as Model; model = Model().fit(frame, frame.a)",
    "after Parquet": _FRAME + "frame.to_parquet('frame.parquet'); frame = pd.read_parquet('frame.parquet')",
    "after DuckDB": _FRAME
    + "import duckdb; sums = duckdb.sql('select round(a, 1), sum(b) from frame group by 1').df()",
    "with a million dicts": "rows = [{'id': n, 'name': str(n)} for n in range(1_000_000)]",
}
CLUTTER = {
    "empty": "pass",
    "10,000 files": "for n in range(10_000): open(f'{n}.txt', 'w').close()",
    "100,000 variables": "globals().update({f'v{n}': n for n in range(100_000)})",
}
PAUSE_SECONDS = 0.1
CALLS = 20


def main() -> None:
    paused, hurried = {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), engines.default() as new_session:
        for name, code in STATES.items():
            with engines.stock() as new_stock:
                runs = {"default": new_session()}
                runs["default"](code)
                runs = {BASELINE: new_stock(), **runs}
                runs[BASELINE](code)
                settle()
                calls = {engine: partial(milliseconds, partial(add, run)) for engine, run in runs.items()}
                paused[name] = in_turns(calls, CALLS, PAUSE_SECONDS)
                hurried[name] = batches_in_turns({engine: partial(small_call, run) for engine, run in runs.items()})
        runs = {name: new_session() for name in CLUTTER}
        for name, run in runs.items():
            run(CLUTTER[name])
        used = in_turns({name: partial(_cpu_of_a_call, run) for name, run in runs.items()}, 3)
    print_table("A small call after a pause of 100 ms (ms)", by_column(paused))
    print_table("A small call, back to back (ms)", by_column(hurried))
    print_table("A small call", by_column({"CPU of host and kernels (ms)": used}))


def _cpu_of_a_call(run: Run) -> float:
    """Counts the work between calls too."""
    add(run)
    settle()
    processes = family()
    before = {each.pid: cpu_seconds([each]) for each in processes}
    for _ in range(CALLS):
        add(run)
        time.sleep(PAUSE_SECONDS)
    return 1000 * sum(max(0, cpu_seconds([each]) - before[each.pid]) for each in processes) / CALLS
