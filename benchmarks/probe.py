"""The measurements that are taken inside an engine's own host process, and the loop that serves them.

This runs in the peers' environments too, so it imports no engine until it is asked to.
"""

import contextlib
import json
import os
import pkgutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.calls import batch
from benchmarks.engines import CellFailed, Engine, NewSession, Run
from benchmarks.measuring import adopt_orphans, expect, family, milliseconds, private_megabytes, settle

CHART = "import pandas as pd\npd.DataFrame({'x': list('abcde'), 'y': [3, 1, 4, 1, 5]}).plot.bar(x='x');"


class Probe:
    """`start` comes first. Times are in milliseconds."""

    _new_session: NewSession
    _run: Run

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._count = self._calls = self._incomplete = 0

    def start(self, engine_name: str, timeout: int) -> float:
        """From importing the engine to the first result of the session that later calls use."""
        began = time.perf_counter()
        engine: Engine = pkgutil.resolve_name(engine_name)
        self._new_session = self._cleanup.enter_context(engine(timeout))
        self._run = self._new_session()
        self._check(self._run("x = 0; 1 + 1").text, "2")
        return 1000 * (time.perf_counter() - began)

    def first_result(self) -> float:
        return milliseconds(lambda: self._add(self._new_session()))

    def first_chart(self) -> float:
        return milliseconds(lambda: self._check(self._new_session()(CHART).images, 1))

    def burst(self, sessions: int) -> float:
        with ThreadPoolExecutor(sessions) as pool:
            return milliseconds(lambda: list(pool.map(lambda _: self._add(self._new_session()), range(sessions))))

    def adding(self) -> float:
        return batch(lambda: self._add(self._run))

    def counting(self) -> float:
        return batch(self.count_once)

    def count_once(self) -> float:
        self._count += 1
        return milliseconds(lambda: self._check(self._run("x += 1; print(x)").text, str(self._count)))

    def settle(self) -> None:
        settle()

    def megabytes(self) -> float:
        settle()
        return private_megabytes(family())

    def percent_without_output(self) -> float:
        return 100 * self._incomplete / self._calls

    def attempt(self, code: str) -> dict[str, object]:
        """Runs a cell that may go wrong in any way, and says what the caller got."""
        began = time.perf_counter()
        text, failure = "", None
        try:
            text = self._run(code).text
        except CellFailed as error:
            failure = f"result: {error.kind}"
        except Exception as error:
            failure = f"raises {type(error).__name__}"
        seconds = time.perf_counter() - began
        return {"seconds": seconds, "failure": failure, "characters": len(text)}

    def _add(self, run: Run) -> None:
        self._check(run("1 + 1").text, "2")

    def _check(self, actual: object, expected: object) -> None:
        """A missing answer is counted, since ipybox can return ahead of a cell's output. A wrong one raises."""
        self._calls += 1
        if actual:
            expect(actual, expected)
        else:
            self._incomplete += 1


def serve() -> None:
    adopt_orphans()
    # Kernels inherit the standard streams, and may echo what cells print.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.ExitStack() as cleanup:
        probe = Probe(cleanup)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(probe, method)(*arguments)), file=replies, flush=True)
