"""Sessions in containers, against a stock local kernel. Run it under `scripts/with-containers`."""

import contextlib
import os
import time
from functools import partial

from benchmarks.calls import add, small_calls
from benchmarks.engines import BASELINE, Engine, NewSession, ours, stock
from benchmarks.measuring import in_turns, milliseconds
from benchmarks.report import print_table

IMAGE = "kernelexec-test"
ROUNDS = 3
SECONDS_TO_REFILL = 3


def main() -> None:
    if not os.environ.get("DOCKER_HOST"):
        print("\nContainers were not measured: run this under scripts/with-containers.")
        return
    engines: dict[str, Engine] = {
        BASELINE: stock,
        "container, undo_depth=0": ours("ContainerCodeExecutor", container_image=IMAGE, undo_depth=0),
        "container": ours("ContainerCodeExecutor", container_image=IMAGE),
    }
    with contextlib.ExitStack() as cleanup:
        opened = {name: cleanup.enter_context(engine()) for name, engine in engines.items()}
        runs = {name: new_session() for name, new_session in opened.items()}
        for run in runs.values():
            add(run)
        arrivals = in_turns({name: partial(_arrive, each) for name, each in opened.items()}, ROUNDS, SECONDS_TO_REFILL)
        time.sleep(SECONDS_TO_REFILL)
        columns = small_calls(runs)
    cold = in_turns({name: partial(_cold_start, engine) for name, engine in engines.items()}, ROUNDS)
    for name, figures in columns.items():
        figures["new session to first result, with a spare (ms)"] = arrivals[name]
        figures["cold start: new executor to first result (ms)"] = cold[name]
    print_table("Containers", columns)


def _arrive(new_session: NewSession) -> float:
    return milliseconds(lambda: add(new_session()))


def _cold_start(engine: Engine) -> float:
    began = time.perf_counter()
    with engine() as new_session:
        add(new_session())
        return 1000 * (time.perf_counter() - began)
