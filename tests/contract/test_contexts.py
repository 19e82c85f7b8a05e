"""A context never hides or replaces newer work, and a call without one says what it could not keep."""

import pytest

from kernelexec import CodeExecutorContext, NotFoundError

pytestmark = pytest.mark.also_remote


@pytest.fixture
def built(session):
    return lambda **seeds: CodeExecutorContext(session.session_id, seeds)


@pytest.fixture
def append(executor):
    return lambda context: executor.execute("rows.append(0); rows", context=context)["output"].strip()


@pytest.mark.parametrize("has_run", [True, False])
def test_a_context_that_is_built_again_does_not_undo_a_set_variable(built, append, has_run):
    first = built(rows=[1])
    if has_run:
        append(first)
    first.set_variable("rows", [8])
    first.set_variable("rows", [9])
    contexts = [first, built(rows=[1]), first, built(rows=[2]), built(rows=[1])]
    assert list(map(append, contexts)) == ["[9, 0]", "[9, 0, 0]", "[9, 0, 0, 0]", "[2, 0]", "[1, 0]"]


def test_a_value_that_was_set_but_not_yet_sent_stands(built, append):
    append(built(rows=[1]))
    other = built()
    append(other)
    other.set_variable("rows", [9])
    assert append(built(rows=[1])) == "[9, 0]"


def test_an_old_context_seeds_only_a_session_that_has_no_seed(executor, session, built, append):
    old, new = built(rows=[1]), built(rows=[2])
    assert list(map(append, [old, new, old, new])) == ["[1, 0]", "[2, 0]", "[2, 0, 0]", "[2, 0, 0, 0]"]
    executor.manager.delete(session.session_id)
    assert append(old) == "[1, 0]"


def test_a_seed_is_no_answer_once_the_session_has_gone(executor, session, built, append):
    context = built(rows=[1])
    append(context)
    executor.manager.delete(session.session_id)
    with pytest.raises(NotFoundError, match="has ended"):
        context.get_variable("rows")
