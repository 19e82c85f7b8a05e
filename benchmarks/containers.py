"""Sessions in containers, against a stock local kernel. Run it under `scripts/with-containers`."""

import os
import time
from statistics import median

from benchmarks.engines import BASELINE, Engine, NewSession, ours, stock
from benchmarks.measuring import expect, milliseconds
from benchmarks.report import Figures, print_table
from benchmarks.sessions import small_call

IMAGE = "kernelexec-test"
SESSIONS = 5
SECONDS_TO_REFILL = 4


def main() -> None:
    if not os.environ.get("DOCKER_HOST"):
        print("\nContainers were not measured: run this under scripts/with-containers.")
        return
    engines = {
        BASELINE: stock,
        "container, undo_depth=0": ours("ContainerCodeExecutor", container_image=IMAGE, undo_depth=0),
        "container": ours("ContainerCodeExecutor", container_image=IMAGE),
    }
    print_table("Containers", {name: _measure(engine) for name, engine in engines.items()})


def _measure(engine: Engine) -> Figures:
    with engine() as new_session:
        _first_result(new_session)
        arrivals = []
        for _ in range(SESSIONS):
            time.sleep(SECONDS_TO_REFILL)
            arrivals.append(milliseconds(lambda: _first_result(new_session)))
        run = new_session()
        run("1")
        time.sleep(SECONDS_TO_REFILL)
        call = small_call(run)
    return {
        "one small call, back to back (ms)": call,
        "new session to first result, with a spare (ms)": median(arrivals),
        "cold start: new executor to first result (ms)": median(_cold_start(engine) for _ in range(3)),
    }


def _first_result(new_session: NewSession) -> None:
    expect(new_session()("1 + 1").text, "2")


def _cold_start(engine: Engine) -> float:
    began = time.perf_counter()
    with engine() as new_session:
        _first_result(new_session)
        return 1000 * (time.perf_counter() - began)
