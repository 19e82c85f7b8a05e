"""How many sessions one executor keeps alive, and what they cost while they wait."""

import time
from functools import partial

import psutil

from benchmarks.calls import batches_in_turns, small_call
from benchmarks.engines import NewSession, Run, ours
from benchmarks.hosts import DEFAULT, hosted
from benchmarks.measuring import cpu_seconds, descendants, expect, family, milliseconds, private_megabytes, settle
from benchmarks.report import Figures, print_table

MOST_SESSIONS = 1000
BYTES_LEFT_FREE = 2 * 2**30
SECONDS_IDLE = 5


def main(most: int = MOST_SESSIONS) -> None:
    with ours("BuiltInCodeExecutor", max_sessions=most)() as new_session:
        runs = [_numbered(new_session, 0)]
        settle()
        private, free = private_megabytes(family()), _free_bytes()
        starting = milliseconds(lambda: _fill(runs, new_session, most))
        if not (added := len(runs) - 1):
            raise RuntimeError(f"Only {_free_bytes() / 2**30:.1f} GB of memory is free.")
        answering = milliseconds(lambda: _ask_each(runs))
        settle()
        figures: Figures = {
            "live sessions, each answering with its own value": len(runs),
            "starting them one after another, per session (ms)": starting / added,
            "a call to each in turn, per session (ms)": answering / len(runs),
            "private memory per session (MB)": (private_megabytes(family()) - private) / added,
            "fall in the machine's free memory, per session (MB)": (free - _free_bytes()) / 2**20 / added,
            "memory still free (GB)": _free_bytes() / 2**30,
            **_idle_load(),
            **_small_calls(runs[0]),
        }
        _ask_each(runs)
    print_table("Capacity", {"default": figures})


def _free_bytes() -> int:
    return psutil.virtual_memory().available


def _numbered(new_session: NewSession, number: int) -> Run:
    run = new_session()
    run(f"mine = {number}")
    return run


def _fill(runs: list[Run], new_session: NewSession, most: int) -> None:
    # A session grows on its second call, so room is kept for that.
    room_each = 4 * 2**20
    while len(runs) < most and _free_bytes() > BYTES_LEFT_FREE + room_each * len(runs):
        runs.append(_numbered(new_session, len(runs)))


def _ask_each(runs: list[Run]) -> None:
    for number, run in enumerate(runs):
        expect(run("print(mine)").text, str(number))


def _idle_load() -> Figures:
    kernels = descendants()
    began, kernels_before = time.perf_counter(), cpu_seconds(kernels)
    host_before = time.process_time()
    time.sleep(SECONDS_IDLE)
    host = 100 * (time.process_time() - host_before) / SECONDS_IDLE
    below = 100 * (cpu_seconds(kernels) - kernels_before) / (time.perf_counter() - began)
    return {"all idle: CPU of host and kernels (% of a core)": host + below, "the kernels' part (% of a core)": below}


def _small_calls(run: Run) -> Figures:
    with hosted(DEFAULT) as other:
        other.start()
        other.ask("settle")
        return batches_in_turns(
            {
                "`1 + 1`, back to back, with all alive (ms)": partial(small_call, run),
                "the same, in a host with one session (ms)": partial(other.ask, "adding"),
            }
        )
