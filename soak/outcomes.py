"""The checks on a result that need nothing but its call: how it ended, whose output it holds, and when it came."""

import re
from dataclasses import dataclass

from kernelexec import ExecutionResult
from soak import cells
from soak.plan import Call
from soak.violation import require

GRACE_SECONDS = 5
"""What docs/limits.md allows between a timeout and the end of a kernel that does not answer."""
START_SECONDS = 60

_LINE = re.compile(r"<(\d+) (\w+)[ \d]*>")
_ENDINGS = {
    "error": ("error", None),
    "crash": ("crashed", "Crash"),
    "exit": ("crashed", "Crash"),
    "hog": ("out_of_memory", "OutOfMemory"),
    "fill": ("error", "OutOfDisk"),
}
_CUT_MARK_CHARACTERS = 200


@dataclass(frozen=True)
class Timing:
    timeout: float
    whole_call: float
    since_first_output: float | None
    """Only for a call that streams."""


def found_mark(call: Call, result: ExecutionResult) -> int | None:
    """None if the cell was stopped before it could say."""
    found = re.findall(rf"<{call.number} was (\d+)>", result.output)
    require(len(found) <= 1, "the cell ran twice")
    return int(found[0]) if found else None


def ended_as_planned(call: Call, result: ExecutionResult) -> bool:
    if call.body in ("hang", "stubborn"):
        return result.status == ("interrupted" if call.stop == "interrupt" else "timeout")
    status, name = _ENDINGS.get(call.body, ("ok", None))
    if call.body == "error" and not re.search(rf"(?<!')<{call.number} failed>", result.errors):
        return False
    return result.status == status and (name is None or (result.error is not None and result.error.name == name))


def ran_to_its_end(call: Call, result: ExecutionResult) -> bool:
    return ended_as_planned(call, result) and (result.status == "ok" or call.body == "error")


def check_output(call: Call, result: ExecutionResult, streamed: str | None, stragglers: set[int]) -> None:
    """`stragglers` are the session's earlier calls that may still print."""
    for name in ("output", "errors", "stdout", "stderr"):
        text = getattr(result, name)
        strangers = _authors(text) - {call.number}
        require(not strangers, f"its {name} holds the output of calls {sorted(strangers)}")
        require(len(text) <= cells.MAX_OUTPUT + _CUT_MARK_CHARACTERS, f"its {name} is longer than max_output")
    strangers = _authors(result.background_output) - stragglers
    require(not strangers, f"its background_output holds the output of calls {sorted(strangers)}")
    if streamed is not None:
        require(_authors(streamed) <= {call.number}, "another call's output was streamed")
        require(result.truncated or streamed == result.stdout, f"{streamed!r} was streamed, which is not its stdout")
    if ran_to_its_end(call, result):
        _check_completeness(call, result)


def check_deadline(result: ExecutionResult | None, timing: Timing, slack: float) -> None:
    allowed = timing.timeout + GRACE_SECONDS + slack
    for seconds in (result and result.execution_time, timing.since_first_output):
        require((seconds or 0) <= allowed, f"it was answered {seconds} s into a cell with {timing.timeout} s to run")
    require(timing.whole_call <= allowed + START_SECONDS, f"it took {timing.whole_call:.1f} s")
    if result and result.status == "timeout":
        require(timing.whole_call >= timing.timeout, f"it timed out after only {timing.whole_call:.3f} s")


def _authors(text: str) -> set[int]:
    return {int(number) for number, _ in _LINE.findall(text)}


def _check_completeness(call: Call, result: ExecutionResult) -> None:
    require(found_mark(call, result) is not None, "its output is missing")
    require(result.truncated == (call.body == "flood"), f"truncated is {result.truncated}")
    require(len(result.images) == (call.body == "chart"), f"it has {len(result.images)} images")
    if call.body == "flood":
        require(result.stdout.endswith(f"<{call.number} end>\n"), "the tail of its output is missing")
    if call.body == "plain" and call.language != "sql":
        require(result.stderr == f"<{call.number} aside>\n", f"its stderr is {result.stderr!r}")
