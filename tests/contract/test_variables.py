import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from kernelexec import CodeExecutorContext, VariableNotFoundError
from support import cases, printed, run_ok

TYPED = pd.DataFrame(
    {
        "count": pd.array([1, None], dtype="Int16"),
        "kind": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
        "when": pd.date_range("2024-03-31", periods=2, tz="Europe/Oslo"),
    },
    pd.MultiIndex.from_tuples([("x", 1), ("y", 2)], names=["letter", "number"]),
)


def test_values_make_the_round_trip(session):
    values = [None, 2**80, "'''\n\\ {x} \0", b"\xff", {1: (2, {3})}, Decimal("1.10"), dt.date(2024, 2, 29), 1j]
    session.set_variable("values", values)
    assert printed(session, "[type(each).__name__ for each in values[:2]]") == "['NoneType', 'int']"
    assert repr(session.get_variable("values")) == repr(values)


@pytest.mark.parametrize(
    "frame",
    cases(
        typed=TYPED,
        empty=TYPED.iloc[:0],
        mixed=pd.DataFrame({"a": [1, "two", None]}),
        same_names=pd.DataFrame([[1, 2.5]], columns=["a", "a"]),
    ),
)
def test_frames_keep_their_dtypes_and_index(session, frame):
    session.set_variable("frame", frame)
    run_ok(session, "copy = frame.copy()")
    pd.testing.assert_frame_equal(session.get_variable("copy"), frame)


def test_a_large_array_arrives_writable(session):
    session.set_variable("array", np.zeros(2_000_000, "float32"))
    run_ok(session, "array += 1")
    np.testing.assert_array_equal(session.get_variable("array"), np.ones(2_000_000, "float32"), strict=True)


def test_a_seed_is_sent_again_only_when_it_changes(executor, session):
    def append(seed):
        context = CodeExecutorContext(session.session_id, {"items": seed})
        return executor.execute("items.append(0); items", context=context)["output"]

    assert [append([1]), append([1]), append([2])] == ["[1, 0]\n", "[1, 0, 0]\n", "[2, 0]\n"]


def test_a_context_reads_its_seed_and_then_the_live_value(executor, context):
    context.set_variable("level", 1)
    assert context.get_variable("level") == 1
    executor.execute("level += 1", context=context)
    assert context.get_variable("level") == 2
    context.set_variable("level", 1)
    assert executor.execute("level", context=context)["output"] == "1\n"


def test_a_missing_variable_gives_the_default_or_an_error(session):
    assert session.get_variable("absent", 5) == 5
    with pytest.raises(VariableNotFoundError, match="absent"):
        session.get_variable("absent")


def test_listing_variables_runs_none_of_their_code(session):
    run_ok(session, "import os\nrows = [1, 2]\nlazy = iter(rows)\nodd = type('Odd', (), {'__repr__': os.abort})()")
    listed = {each.name: each.type for each in session.variables()}
    assert listed == {"rows": "list", "lazy": "list_iterator", "odd": "Odd"}
    assert printed(session, "next(lazy)") == "1"
