"""Which state an undo returns to, and what it says."""

import pytest

from kernelexec import KernelError, UndoError
from scripted import CRASH
from support import kinds, numbers, run_ok, told


def count_to(session, last):
    for n in range(last + 1):
        run_ok(session, f"n = {n}; write('{n}')")


def state_of(session):
    return session.get_variable("n", None), [file.path for file in session.list_files()]


def test_undo_past_the_depth_changes_nothing(session):
    count_to(session, 4)
    with pytest.raises(UndoError, match="undo_depth is 3"):
        session.undo(4)
    session.undo(2)
    with pytest.raises(UndoError):
        session.undo(2)
    assert state_of(session) == (2, ["0", "1", "2"])
    assert numbers(told(run_ok(session, "pass"), "undone")) == [4, 5]


def test_only_the_snapshots_that_an_undo_can_reach_are_kept(launcher, session):
    count_to(session, 9)
    state_of(session)
    assert [each["n"] for each in launcher.kernel.snapshots.values()] == [6, 7, 8, 9]


def test_an_undo_whose_worker_dies_as_it_wakes_says_that_only_the_files_went_back(launcher, session):
    count_to(session, 1)
    launcher.faults["start"].append(CRASH)
    with pytest.raises(KernelError, match="Only the files went back to before cell 2"):
        session.undo()
    assert state_of(session) == (1, ["0"])
    result = run_ok(session, "pass")
    assert (kinds(result), numbers(told(result, "undone"))) == (["not_rolled_back", "undone", "restored"], [2])


def test_a_cell_that_was_rolled_back_is_no_step(session):
    count_to(session, 1)
    session.run("crash()")
    session.run("n = 9; 1 / 0", atomic=True)
    session.undo()
    assert state_of(session) == (0, ["0"])


def test_what_the_host_gave_before_the_cell_stays(session):
    count_to(session, 0)
    session.set_variable("n", 7)
    session.write_file("given", "a")
    run_ok(session, "n += 1; remove('given')")
    session.undo()
    assert state_of(session) == (7, ["0", "given"])


def test_what_the_host_gave_after_the_cell_stays_or_is_named(session):
    count_to(session, 1)
    session.set_variable("late", 7)
    session.write_file("given", "a")
    session.undo()
    assert state_of(session) == (0, ["0", "given"])
    assert "`late`" in told(run_ok(session, "pass"), "undone")
