"""What the host does, and says, when a cell, a worker or a whole kernel comes to a bad end."""

import asyncio

import pytest

from kernelexec import AsyncSessionManager, KernelError
from kernelexec.kernel import connection
from scripted import CRASH, MISSED, SILENCE
from support import cases, kinds, numbers, printed, run_ok, told


def test_a_crash_takes_back_variables_and_files_any_number_of_times(session):
    run_ok(session, "rows = [1]")
    for _ in range(10):
        result = session.run("rows.append(2); write('new'); print('seen'); crash()")
        assert (result.status, result.exit_code, result.state) == ("crashed", 139, "rolled_back")
        assert (result.stdout, result.files, kinds(result)) == ("seen\n", [], ["rolled_back"])
    assert (printed(session, "print(rows)"), session.list_files()) == ("[1]", [])


@pytest.mark.parametrize(
    ("ending", "outcome", "left"), cases(obeys=("hang()", "kept", "2"), ignores=("hang_in_c()", "rolled_back", "1"))
)
def test_a_timeout_keeps_what_was_done_unless_the_worker_had_to_be_killed(session, ending, outcome, left):
    run_ok(session, "x = 1")
    result = session.run(f"x = 2; {ending}", timeout=0.01)
    assert (result.status, result.exit_code, result.state) == ("timeout", 124, outcome)
    assert printed(session, "print(x)") == left


def test_a_kernel_that_ignores_an_interrupt_is_given_up(launcher, session):
    run_ok(session, "x = 1")
    launcher.faults["interrupt"].append(SILENCE)
    result = session.run("hang()", timeout=0.01)
    assert (result.status, result.state, kinds(result)) == ("timeout", "lost", ["lost"])
    assert run_ok(session, "print('x' in dir())").output == "False\n"


def test_a_worker_that_died_while_idle_costs_the_next_cell_nothing(launcher, session):
    run_ok(session, "x = 1")
    launcher.kernel.kill_idle_worker("python")
    result = run_ok(session, "print(x)")
    assert (result.output, result.state, result.execution_count, kinds(result)) == ("1\n", "kept", 2, ["restored"])


def test_a_worker_that_keeps_dying_is_not_asked_for_ever(launcher, session):
    launcher.faults["execute"].extend([CRASH | {"started": False}] * 10)
    assert session.run("x = 1").status == "crashed"
    assert len(launcher.faults["execute"]) == 7


def test_one_languages_crash_spares_the_others(session):
    run_ok(session, "x = 1")
    run_ok(session, "y = 2", language="bash")
    result = session.run("crash()", language="bash")
    assert result.state == "lost" and "bash" in told(result, "lost") and "python" not in told(result, "lost")
    assert printed(session, "print(x)") == "1"


def test_a_lost_kernel_is_told_once_for_each_language_and_keeps_the_files(session):
    run_ok(session, "y = 2; write('kept')", language="bash")
    result = session.run("kill_kernel()")
    assert (result.status, result.state, kinds(result)) == ("crashed", "lost", ["lost", "lost"])
    assert "bash" in result.notices[0] and "python" in result.notices[1]
    assert [file.path for file in session.list_files()] == ["kept"]
    assert (run_ok(session, "pass").state, kinds(run_ok(session, "pass"))) == ("kept", [])


def test_with_no_snapshots_a_crash_loses_the_variables(make_manager):
    session = make_manager(undo_depth=0).session("s")
    run_ok(session, "x = 1")
    assert session.run("crash()").state == "lost"
    assert session.get_variable("x", None) is None


def test_a_snapshot_that_was_missed_is_not_relied_on(launcher, session):
    run_ok(session, "x = 1")
    launcher.faults["freeze"].append(MISSED)
    launcher.faults["snapshot"].extend([{"refusal": "no memory"}] * 9)
    run_ok(session, "x = 2")
    with pytest.raises(KernelError, match="no snapshot could be taken"):
        session.run("x = 3", atomic=True)
    result = session.run("crash()")
    assert (result.state, numbers(told(result, "lost"))) == ("lost", [1])
    assert printed(session, "print(x)") == "1"


def test_a_snapshot_that_does_not_wake_is_a_loss(launcher, session):
    run_ok(session, "x = 1")
    launcher.faults["start"].append(CRASH)
    result = session.run("crash()")
    assert (result.state, kinds(result)) == ("lost", ["not_rolled_back", "lost"])


def test_an_atomic_cell_whose_snapshot_has_gone_says_that_its_effects_stand(launcher, session):
    run_ok(session, "x = 1")
    launcher.faults["replace"].append({"missing": True})
    result = session.run("x = 2; 1 / 0", atomic=True)
    assert (result.state, kinds(result)) == ("kept", ["not_rolled_back"])
    assert printed(session, "print(x)") == "2"


def test_a_kernel_that_stops_answering_during_a_rollback_is_given_up(launcher, session, monkeypatch):
    monkeypatch.setattr(connection, "_REPLACE_SECONDS", 0.01)
    run_ok(session, "y = 1", language="bash")
    launcher.faults["replace"].append(SILENCE)
    result = session.run("1 / 0", atomic=True)
    assert result.state == "lost" and "bash" in told(result, "lost")


def test_a_reply_is_checked_as_the_type_that_its_request_has(launcher, session):
    launcher.faults["execute"].append({"segments": "only a save has these"})
    assert session.run("pass").status == "ok"
    launcher.faults["execute"].append({"changed": "a cell has these"})
    assert session.run("pass").status == "crashed"


def test_a_cell_cannot_pose_as_the_host(session):
    session.write_file("given", "a")
    (real,) = run_ok(session, "pass").notices
    assert kinds(run_ok(session, f"notify({real!r})")) == ["cell"]


def test_the_rollback_of_a_cancelled_cell_is_not_blamed_on_the_next(launcher):
    async def cancel():
        async with AsyncSessionManager(launcher) as manager:
            session, begun = manager.session("s"), asyncio.Event()
            call = asyncio.create_task(session.run("print(1); hang()", atomic=True, on_stdout=lambda _: begun.set()))
            await begun.wait()
            call.cancel()
            await asyncio.wait([call])
            return await session.run("pass")

    result = asyncio.run(cancel())
    assert (result.state, kinds(result)) == ("kept", ["earlier_rollback"])
    assert numbers(result.notices[0]) == [1]
