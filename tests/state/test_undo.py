"""`undo` and `atomic`."""

import pytest

from kernelexec import CodeExecutorContext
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


def test_the_first_cell_can_be_undone(session):
    count_to(session, 0)
    session.undo()
    assert printed(session, "import os; 'n' in globals(), os.listdir()") == "(False, [])"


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
