"""Starting sessions, small calls and memory."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.calls import BACK_TO_BACK, batches_in_turns
from benchmarks.engines import BASELINE
from benchmarks.hosts import DEFAULT, STOCK, Contender, Host, hosted
from benchmarks.measuring import expect, in_turns
from benchmarks.report import Figures, by_column, print_table

CONTENDERS = {
    BASELINE: STOCK,
    "local": Contender("benchmarks.engines:local"),
    "sandboxed": Contender("benchmarks.engines:sandboxed"),
    "default": DEFAULT,
}
FIRST_RESULT = "new session to first result (ms)"
FIRST_CHART = "new session to first pandas chart (ms)"
MEMORY = "private memory per session after a chart (MB)"
COUNTING = "`x += 1; print(x)`, back to back (ms)"
AFTER_A_PAUSE = "`x += 1; print(x)`, after a pause (ms)"
WITHOUT_OUTPUT = "calls that came back without their output (%)"

SESSIONS = 5
PAUSED_CALLS = 15
COLD_STARTS = 3
BURST = 32
SECONDS_TO_REFILL = 0.25
SECONDS_OF_PAUSE = 0.5


def main() -> None:
    report(compare(CONTENDERS))


def compare(contenders: Mapping[str, Contender]) -> dict[str, Figures]:
    """All the engines are up at once, and take turns."""
    with contextlib.ExitStack() as cleanup:
        hosts = {name: cleanup.enter_context(hosted(contender)) for name, contender in contenders.items()}
        for host in hosts.values():
            host.start()
            host.ask("first_chart")
            host.ask("settle")

        def each(method: str) -> dict[str, Callable[[], float]]:
            return {name: partial(host.ask, method) for name, host in hosts.items()}

        rows = {FIRST_RESULT: in_turns(each("first_result"), SESSIONS, SECONDS_TO_REFILL)}
        before = _megabytes(hosts)
        rows[FIRST_CHART] = in_turns(each("first_chart"), SESSIONS, SECONDS_TO_REFILL)
        rows[MEMORY] = {name: (after - before[name]) / SESSIONS for name, after in _megabytes(hosts).items()}
        rows[BACK_TO_BACK] = batches_in_turns(each("adding"))
        rows[COUNTING] = batches_in_turns(each("counting"))
        rows[AFTER_A_PAUSE] = in_turns(each("count_once"), PAUSED_CALLS, SECONDS_OF_PAUSE / len(hosts))
        rows[f"burst of {BURST} new sessions, to the last result (ms)"] = in_turns(
            {name: partial(hosts[name].ask, "burst", BURST) for name in CONTENDERS}, 1, SECONDS_TO_REFILL
        )
        rows[WITHOUT_OUTPUT] = {name: ask() for name, ask in each("percent_without_output").items()}
        expect([name for name in CONTENDERS if rows[WITHOUT_OUTPUT][name]], [])
    rows["cold process: import to first result (ms)"] = in_turns(
        {name: partial(_cold_start, contender) for name, contender in CONTENDERS.items()}, COLD_STARTS
    )
    return by_column(rows)


def report(columns: Mapping[str, Figures]) -> None:
    print_table("Sessions", {name: columns[name] for name in CONTENDERS})


def _megabytes(hosts: Mapping[str, Host]) -> dict[str, float]:
    return {name: host.ask("megabytes") for name, host in hosts.items()}


def _cold_start(contender: Contender) -> float:
    with hosted(contender) as host:
        return host.start()
