"""What each engine is seen to do when a cell goes wrong."""

import contextlib
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from benchmarks.hosts import Contender, Host, hosted
from benchmarks.report import print_rows

SECONDS_PAST_TIMEOUT = 10
SECONDS_TO_THINK = 1


@dataclass(frozen=True)
class Fault:
    code: str
    timeout: int = 5
    timed_alone: bool = False
    """Otherwise the engines meet it at the same time, since they mostly wait."""


# The loops last for minutes, but do end, so that nothing spins for ever if the benchmark is killed.
FAULTS = {
    "stuck loop in Python": Fault("for _ in range(10**10): pass"),
    "stuck loop in C": Fault("sum(range(10**10))"),
    "segfault": Fault("import ctypes; ctypes.string_at(0)"),
    "50 MB print": Fault("print('x' * 50_000_000)", timeout=10, timed_alone=True),
}


@dataclass(frozen=True)
class Observation:
    seconds: float
    returned: str
    next_cell_failure: str | None
    variables_kept: bool

    @property
    def afterwards(self) -> str:
        if self.next_cell_failure:
            return self.next_cell_failure
        return f"runs, variables {'kept' if self.variables_kept else 'lost'}"


Observations = dict[str, dict[str, Observation]]
"""By fault, then by engine."""


def observe(contenders: Mapping[str, Contender]) -> Observations:
    return {name: _observe(fault, contenders) for name, fault in FAULTS.items()}


def report(observations: Observations) -> None:
    rows = (
        [f"{fault}, {FAULTS[fault].timeout} s timeout", engine, f"{seen.seconds:.2f}", seen.returned, seen.afterwards]
        for fault, engines in observations.items()
        for engine, seen in engines.items()
    )
    print_rows(["Fault", "Engine", "Returns after (s)", "With", "The next cell"], rows)


def _observe(fault: Fault, contenders: Mapping[str, Contender]) -> dict[str, Observation]:
    with ThreadPoolExecutor(len(contenders)) as pool, contextlib.ExitStack() as cleanup:
        hosts = [cleanup.enter_context(hosted(contender)) for contender in contenders.values()]
        list(pool.map(lambda host: host.start(fault.timeout), hosts))
        trial = partial(_trial, fault)
        return dict(zip(contenders, map(trial, hosts) if fault.timed_alone else pool.map(trial, hosts), strict=True))


def _trial(fault: Fault, host: Host) -> Observation:
    patience = fault.timeout + SECONDS_PAST_TIMEOUT
    try:
        first = host.ask("attempt", fault.code, patience=patience)
    except TimeoutError:
        return Observation(patience, "still nothing", "cannot be sent", variables_kept=False)
    returned = first["failure"] or f"{first['characters']:,} characters"
    time.sleep(SECONDS_TO_THINK)
    try:
        failure = host.ask("attempt", "pass", patience=patience)["failure"]
        kept = not failure and not host.ask("attempt", "x", patience=patience)["failure"]
    except TimeoutError:
        failure, kept = "hangs", False
    return Observation(first["seconds"], returned, failure, kept)
