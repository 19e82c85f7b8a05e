"""Each of the soak's checks can fail."""

import asyncio
import subprocess
import time

import pytest

from kernelexec import ExecutionResult
from kernelexec.models.notices import Notice, as_fields
from kernelexec.state.store import Store
from soak import host, leftovers, outcomes, plan, victims
from soak.caller import Caller, Stage
from soak.model import SessionModel
from soak.plan import Call
from soak.violation import Violation
from support import cases

FRESH = as_fields([Notice("lost", "Its python variables are those of cell 1.")])


def result(number, was, **changes):
    line, aside = f"<{number} was {was}>\n", f"<{number} aside>\n"
    fields = {"output": line, "stdout": line, "stderr": aside, "errors": aside, "execution_count": number}
    return ExecutionResult(**fields | changes)


@pytest.fixture
def model():
    """After two cells."""
    made = SessionModel()
    for number in (1, 2):
        made.accept(Call(number, 0), result(number, number - 1), time.monotonic())
    return made


def test_a_seed_decides_the_plan():
    first, again, other = (list(plan.make(seed, 500, 5)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_reported_loss_after_a_fault_passes(model):
    model.harm()
    model.accept(Call(3, 0), result(3, 1, state="lost", **FRESH), time.monotonic())
    assert not model.is_harmed("python")


@pytest.mark.parametrize(
    ("call", "answer", "message"),
    cases(
        silent_loss=({}, result(3, 0), "held 0, but"),
        false_report=({}, result(3, 0, state="lost", **FRESH), "held 0, but"),
        false_alarm=({}, result(3, 2, state="lost", **FRESH), "held 2, but"),
        wrong_state=({}, result(3, 1, **FRESH), "its state is kept"),
        unexplained=({}, result(3, 2, state="lost"), "no notice says"),
        silent_crash=({"body": "crash"}, result(3, 2, status="crashed"), "no notice says"),
        wrong_number=({}, result(3, 2, execution_count=7), "it is cell 7"),
        twice=({}, result(3, 2, output="<3 was 2><3 was 3>"), "ran twice"),
        unlisted_file=({"writes": "text"}, result(3, 2), "not among its files"),
    ),
)
def test_no_fault_excuses_an_untrue_result(model, call, answer, message):
    model.harm()
    with pytest.raises(Violation, match=message):
        model.accept(Call(3, 0, **call), answer, time.monotonic())


@pytest.mark.parametrize(
    ("call", "answer", "message"),
    cases(
        loss=({}, result(3, 1, state="lost", **FRESH), "for no reason"),
        failure=({}, result(3, 2, status="timeout"), "for no reason"),
        atomic=({"body": "error", "atomic": True}, result(3, 2, status="error", errors="<3 failed>"), "not rolled"),
    ),
)
def test_without_a_fault_nothing_may_go_wrong(model, call, answer, message):
    with pytest.raises(Violation, match=message):
        model.accept(Call(3, 0, **call), answer, time.monotonic())


def test_a_loss_seen_between_cells_has_to_be_reported(model):
    model.marks["python"].see(1)
    with pytest.raises(Violation, match="does not report it"):
        model.accept(Call(3, 0), result(3, 1), time.monotonic())


@pytest.mark.parametrize(
    ("changes", "streamed", "message"),
    cases(
        stranger=({"stdout": "<2 late>"}, None, r"stdout holds the output of calls \[2\]"),
        background=({"background_output": "<9 late>"}, None, "background_output holds"),
        stream=({}, "<2 late>", "another call's"),
        short_stream=({}, "", "not its stdout"),
        missing=({"output": ""}, None, "is missing"),
        unbounded=({"output": "x" * 10**5}, None, "longer than max_output"),
    ),
)
def test_wrong_output(changes, streamed, message):
    outcomes.check_output(Call(3, 0), result(3, 2, background_output="<2 late>"), "<3 was 2>\n", {2})
    with pytest.raises(Violation, match=message):
        outcomes.check_output(Call(3, 0), result(3, 2, **changes), streamed, {2})


@pytest.mark.parametrize(("seconds", "whole", "since_output"), [(6.1, 7, None), (1, 7, 6.1), (1, 67, None)])
def test_a_missed_deadline(seconds, whole, since_output):
    outcomes.check_deadline(result(1, 0, execution_time=6), outcomes.Timing(1, 66, 6), slack=0)
    with pytest.raises(Violation):
        outcomes.check_deadline(result(1, 0, execution_time=seconds), outcomes.Timing(1, whole, since_output), slack=0)


@pytest.mark.parametrize("answer", [{"defect": "OSError"}, {"error": "KernelError"}])
def test_an_exception_is_shown_with_the_sessions_history(answer):
    class Raising:
        async def ask(self, *_, **__):
            return answer

    with pytest.raises(Violation, match=r"(?s)it raised.*last calls:\n#1 hibernate"):
        asyncio.run(Caller(0, Stage(Raising(), None, 0)).make(Call(1, 0, "hibernate")))


def test_leftovers(tmp_path, monkeypatch):
    monkeypatch.setattr(victims, "reap_orphans", lambda sparing: None)  # They are other tests' children.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert any(f"({process.pid})" in each for each in leftovers.processes(host=0))
    store = Store(tmp_path)
    store.folder("kept").mkdir(parents=True)
    with (store.folder("kept") / "session.draft").open("w") as file:
        assert file.name in dict(host.descriptors()).values()
    with pytest.raises(Violation, match=r"files left over: \w+/session.draft"):
        asyncio.run(leftovers.require_none("files", lambda: leftovers.saved_files(store, ["kept"]), patience=0))
