"""`undo` and `atomic`."""

import pytest

from kernelexec import CodeExecutorContext, KernelError, UndoError
from support import HANG, cases, printed, run_ok

pytestmark = pytest.mark.slow

STATE = "import os; n, sorted(os.listdir())"


@pytest.fixture(scope="module")
def executor(make_executor):
    with make_executor(undo_depth=3) as opened:
        yield opened


def count_to(session, last):
    for n in range(last + 1):
        run_ok(session, f"n = {n}; open('{n}', 'w').close()")


@pytest.mark.parametrize("steps", [[3], [1, 2]], ids=str)
def test_undo_takes_back_variables_and_files(session, steps):
    count_to(session, 4)
    for each in steps:
        session.undo(each)
    left = 4 - sum(steps)
    assert printed(session, STATE) == str((left, [str(n) for n in range(left + 1)]))


def test_undo_past_the_depth_changes_nothing(session):
    count_to(session, 4)
    with pytest.raises(UndoError, match="undo_depth is 3"):
        session.undo(4)
    session.undo(2)
    with pytest.raises(UndoError):
        session.undo(2)
    assert printed(session, STATE) == "(2, ['0', '1', '2'])"


def test_an_undo_whose_worker_dies_as_it_wakes_says_what_went_back(session):
    # A waking worker returns to its directory.
    run_ok(session, "import os; n, chdir, os.chdir = 0, os.chdir, lambda _: os._exit(1)")
    run_ok(session, "n, os.chdir = 1, chdir; open('new', 'w').close()")
    with pytest.raises(KernelError, match="Only the files went back to before cell 2"):
        session.undo()
    result = run_ok(session, STATE)
    assert result.output.strip() == "(1, [])"
    assert "Only the files went back" in result.notices[1]


def test_the_first_cell_can_be_undone(session):
    count_to(session, 0)
    session.undo()
    assert printed(session, "import os; 'n' in globals(), os.listdir()") == "(False, [])"


def test_a_cell_that_was_rolled_back_is_no_step(session):
    count_to(session, 1)
    session.run("import os; os._exit(1)")
    session.run("n = 9; 1 / 0", atomic=True)
    session.undo()
    assert printed(session, STATE) == "(0, ['0'])"


def test_what_the_host_gave_before_the_cell_stays(session):
    count_to(session, 0)
    session.set_variable("n", 7)
    session.write_file("given", "a")
    run_ok(session, "import os; n += 1; os.remove('given')")
    session.undo()
    assert printed(session, STATE) == "(7, ['0', 'given'])"


def test_what_the_host_gave_after_the_cell_stays_or_is_named(session):
    count_to(session, 1)
    session.set_variable("late", 7)
    session.write_file("given", "a")
    session.undo()
    result = run_ok(session, STATE)
    assert result.output.strip() == "(0, ['0', 'given'])"
    assert "`late`" in " ".join(result.notices)


def test_a_seed_is_sent_again_if_its_arrival_is_undone(executor, session):
    count_to(session, 1)
    context = CodeExecutorContext(session_id=session.session_id, variables={"rows": [1]})
    executor.execute("rows.append(2)", "python", context)
    session.undo(2)
    assert executor.execute("n, rows", "python", context)["output"].strip() == "(0, [1])"


@pytest.mark.parametrize("failure", cases(error="1 / 0", exit="exit(3)", command="!false", timeout=HANG))
def test_an_atomic_cell_is_all_or_nothing(session, failure):
    count_to(session, 0)
    code = f"n = 1; open('new', 'w'); print('seen')\n{failure}"
    result = session.run(code, atomic=True, timeout=3 if failure == HANG else None)
    assert (result.state, result.files, result.stdout) == ("rolled_back", [], "seen\n")
    assert printed(session, STATE) == "(0, ['0'])"
    assert run_ok(session, "n = 2", atomic=True).state == "kept"
