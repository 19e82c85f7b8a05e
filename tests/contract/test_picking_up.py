"""A model that has lost its context, or a cell, can tell what the session holds."""

import pytest

from support import printed, run_ok, told

CRASH = "import os; os._exit(1)"
ORIGINS = {
    "a = 1": ["made in cell {}: a = 1"],
    "b = 1; b = 2  # Twice.": ["made in cell {}: b = 2"],
    "c = [\n    1,  # One.\n    2,\n]": ["made in cell {}: c = [1, 2]"],
    "d = [1]\nd = d + [2]\nprint(d)": ["made in cell {}: d = [1]", "changed in cell {}: d = d + [2]"],
    "e = []\nfor _ in 'ab':\n    pass\n    e.append(1)": [
        "made in cell {}: e = []",
        "changed in cell {}: for _ in 'ab': ... e.append(1)",
    ],
    "f = 1\nif not f:\n    f = 2": ["made in cell {}"],
    "g = 1\n1 / 0\ng = 2": ["made in cell {}: g = 1"],
    "h = 1\nh = 2; 1 / 0; h = 3": ["made in cell {}"],
    "i = 1\nraise SystemExit\ni = 2": ["made in cell {}: i = 1"],
    "exec('j = 1')": ["made in cell {}"],
    "%time pass\n_ = 'é'; k = 1": ["made in cell {}: k = 1"],
    "with open('/dev/null') as _file:\n    m = _file.read()": [
        "made in cell {}: with open('/dev/null') as _file: ... m = _file.read()"
    ],
    "def n(): pass": ["made in cell {}"],
}


def origins(session):
    """The lines under each variable's own, in the order of the description."""
    section = session.describe().split("\nImports:")[0].split("\nFiles")[0]
    return {entry.split()[0]: entry.split("\n  ")[1:] for entry in section.split("\n- ")[1:]}


@pytest.mark.executors("namespaces")
def test_a_line_is_given_only_if_it_is_certain(session):
    expected = []
    for code, lines in ORIGINS.items():
        cell = session.run(code).execution_count
        expected.insert(0, [line.format(cell) for line in lines])
    assert list(origins(session).values()) == expected


@pytest.mark.executors("namespaces")
def test_a_value_that_no_cell_was_seen_to_make_has_no_line(session):
    run_ok(session, "import threading; given = 1; late = [1]; _go = threading.Event(); _done = threading.Event()")
    run_ok(session, "threading.Thread(target=eval('lambda: (_go.wait(), globals().update(late=[2]))')).start()")
    session.set_variable("given", 1)
    run_ok(session, "_go.set()")
    run_ok(session, "[it.join() for it in threading.enumerate() if 'lambda' in it.name]")
    found = origins(session)
    assert found["given"] == ["set by the application"] and "late = [1]" not in str(found["late"])


@pytest.mark.executors("namespaces")
def test_a_loops_own_variable_comes_last(session):
    run_ok(session, "rows = [1]")
    run_ok(session, "for row in rows: total = row")
    assert list(origins(session)) == ["total", "rows", "row"]


def test_the_account_and_the_history_follow_the_state(make_executor, tmp_path):
    made, changed = "made in cell 1: rows = [3, 1]", "changed in cell 3: rows.sort()"

    def check(session):
        assert list(origins(session).items()) == [("rows", [made, changed]), ("other", ["made in cell 1: other = 0"])]
        assert printed(session, "%history -n 1-6") == "1: rows = [3, 1]; other = 0\n   3:\n!true\nrows.sort()"
        assert printed(session, "print(In[1], In[2] == '', In[-1][:5])") == "rows = [3, 1]; other = 0 True print"

    with make_executor(state_dir=tmp_path) as executor:
        session = executor.session("a")
        run_ok(session, "rows = [3, 1]; other = 0")
        run_ok(session, "rows = 'undone'")
        session.undo()
        run_ok(session, "!true\nrows.sort()")
        session.checkpoint("sorted")
        run_ok(session, "other = 'restored'")
        session.restore("sorted")
        session.run(f"other = 'crashed'; {CRASH}")
        session.run("other = 'failed'; 1 / 0", atomic=True)
        check(session)
        check(session.fork("b"))
    with make_executor(state_dir=tmp_path) as executor:
        session = executor.session("a")
        check(session)
        assert printed(session, "%history -g sort") == "3:\n!true\nrows.sort()"
        assert printed(session, "%history -l 1") == "%history -g sort"


def test_uploads_are_told_from_outputs(session):
    for name in ("kept.csv", "spoiled.csv", "back.csv"):
        session.write_file(name, b"a")
    run_ok(session, "for _name in ('out.csv', 'spoiled.csv'): open(_name, 'w').write('abc')")
    run_ok(session, "open('back.csv', 'w').write('abc')")
    session.undo()
    session.write_file("new.csv", b"a")
    uploads, outputs = session.describe().split("Uploads:\n")[1].split("\nOutputs:\n")
    assert outputs == "- out.csv (3 bytes, written in cell 1)"
    assert sorted(uploads.split("\n")) == [
        "- back.csv (1 byte)",
        "- kept.csv (1 byte)",
        "- new.csv (1 byte)",
        "- spoiled.csv (3 bytes, changed in cell 1)",
    ]


@pytest.mark.executors("namespaces")
def test_a_schema_is_given_once_and_the_latest_work_is_kept(session):
    table = "pd.DataFrame({'amount_in_eur': [1], 'day': 2})"
    run_ok(session, f"import pandas as pd\nfor _n in range(80): globals()[f't{{_n}}'] = {table}")
    run_ok(session, "km = 5 * 1.609; _ = open('out.csv', 'w').close()")
    assert session.describe().count("amount_in_eur") == 1
    for size in (1, 20, 60, 150, 400, 1500):
        text = session.describe(max_chars=size)
        assert len(text) <= size and (size < 150 or "km = 5 * 1.609" in text)
    assert "out.csv" in text and "pandas as pd" in text


def test_a_cell_can_ask_for_the_account(session):
    session.write_file("in.csv", b"a")
    run_ok(session, "total = 42")
    assert printed(session, "# Where was I?\n%whos") == session.describe()
    assert "later" in printed(session, "later = 1\n%whos")


@pytest.mark.parametrize(("ending", "options"), [(CRASH, {}), ("1 / 0", {"atomic": True})], ids=["crash", "atomic"])
def test_a_rollback_names_what_went_with_it(session, ending, options):
    run_ok(session, "import json, os; kept = 1")
    code = f"import json, decimal as dec\nkept = fresh = 2\n!true\ndef helper(): local = 1\n{ending}"
    assert told(session.run(code, **options), "rolled_back").endswith("imports dec; names fresh, helper.")
