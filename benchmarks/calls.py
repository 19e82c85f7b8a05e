"""Small calls, timed and checked."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.engines import Run
from benchmarks.measuring import expect, in_turns
from benchmarks.report import Figures, by_column

BACK_TO_BACK = "`1 + 1`, back to back (ms)"
ROUNDS = 7
BATCH_SECONDS = 0.25
SECONDS_TO_SETTLE = 0.05


def batch(call: Callable[[], object]) -> float:
    """Milliseconds a call, back to back. It is the mean, so that work put off until a later call counts too."""
    call()  # The first follows a pause.
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < BATCH_SECONDS:
        call()
        calls += 1
    return 1000 * elapsed / calls


def batches_in_turns(batches: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    return in_turns(batches, ROUNDS, SECONDS_TO_SETTLE)


def add(run: Run) -> None:
    expect(run("1 + 1").text, "2")


def small_call(run: Run) -> float:
    return batch(partial(add, run))


def small_calls(runs: Mapping[str, Run]) -> dict[str, Figures]:
    return by_column({BACK_TO_BACK: batches_in_turns({name: partial(small_call, run) for name, run in runs.items()})})
