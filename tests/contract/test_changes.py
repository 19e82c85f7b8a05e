import pytest

from support import numbers, printed, run_ok, told

STATE = """
import numpy as np, pandas as pd
df = pd.DataFrame({"a": [2.0, None, 1.0], "b": ["x", "y", "z"], "c": pd.Categorical(["u", "v", "u"])})
big = pd.DataFrame(np.zeros((300_000, 2)), columns=["a", "b"])
array, items, nested = np.arange(4.0), [1, 2], {"k": [{"n": 1}]}
one = other = [0]
class Box:
    def add(self): items.append(3)
box = Box()
def grow(): items.append(3)
def poke(frame): frame.iloc[7, 0] = 5
"""
EDITS = {
    "df.sort_values('a', inplace=True)": "df",
    "df.fillna({'a': 0}, inplace=True)": "df",
    "df.loc[0, 'b'] = 'w'": "df",
    "df.loc[0, 'c'] = 'v'": "df",
    "df.rename(columns={'b': 'B'}, inplace=True)": "df",
    "items.append(3)": "items",
    "nested['k'][0]['n'] = 2": "nested",
    "array[0] = 1": "array",
    "array *= 2": "array",
    "box.size = 1": "box",
    "one.append(1)": "one other",
    "grow()": "items",
    "box.add()": "items",
    "big.loc[11, 'a'] = 1": "big",
    "poke(big)": "big",
    "big.loc[13, 'a'] = 1\n1 / 0": "big",
    "big.drop(columns='absent', inplace=True)": "",
    "del items\nitems = [7, 8]": "items",
    "globals()['it' + 'ems'].append(1)": "items",
    "df.describe(); df.values; df.groupby('c').size(); big.sum(); array.sum(); nested['k']; box; poke": "",
}


def changes(result):
    return {each.name: (each.change, each.type, each.summary) for each in result.variables}


def test_edits_in_place_are_noticed_and_reads_are_not(session):
    run_ok(session, STATE)
    noticed = {code: " ".join(sorted(changes(session.run(code)))) for code in EDITS}
    assert noticed == EDITS


LARGE = """
import numpy as np, pandas as pd, polars as pl
grid, text = np.zeros(10**6), "a b" * 10**6
view = grid[1000:1010]
big = pd.DataFrame({"a": np.arange(300_000.0), "s": "x y"})
polar = pl.DataFrame({"a": [2, 1]})
series = pl.Series([2, 1])
"""
LARGE_EDITS = {
    "big.dropna(inplace=True); big.drop_duplicates('a', inplace=True)": "",
    "big.query('a != 7', inplace=True)": "big",
    "big.replace({'a': {9: 0}}, inplace=True)": "big",
    "big.s[:3].str.partition(' '); text.partition(' ')[0]": "",
    "polar.sort('a'); polar.reverse(); polar.clear(); series.sort()": "",
    "polar.replace_column(0, pl.Series('a', [5, 6]))": "polar",
    "series.sort(in_place=True); series.scatter(0, 7)": "series",
    "np.add.at(grid, [5], 1)": "grid",
    "view[1] = 1": "grid view",
}


@pytest.mark.executors("namespaces")
def test_values_that_are_too_large_to_compare_are_judged_by_their_own_methods(session):
    run_ok(session, LARGE)
    assert {code: " ".join(sorted(changes(run_ok(session, code)))) for code in LARGE_EDITS} == LARGE_EDITS


def test_created_modified_and_deleted(session):
    session.set_variable("given", [1])
    code = "import pandas as pd\n_hidden = 1\ndf = pd.DataFrame({'a': [1, None], 'b': 2})\ndef f(x, y=2): pass"
    assert changes(session.run(code)) == {
        "df": ("created", "DataFrame", "2 rows x 2 columns: a float64, b int64"),
        "f": ("created", "function", "f(x, y=2)"),
    }
    summary = "1 row (was 2) x 2 columns (added c; removed b): a float64, c bool"
    assert changes(session.run("df.dropna(inplace=True); df['c'] = True; del df['b'], given, pd\n1 / 0")) == {
        "df": ("modified", "DataFrame", summary),
        "given": ("deleted", "list", ""),
    }
    session.undo()
    assert changes(session.run("df, given")) == {}


@pytest.mark.parametrize("base", ["object", "list", "dict", "str", "pd.DataFrame", "metaclass=Meta"])
@pytest.mark.linux(reason="elsewhere each cell ends with a save, and pickling runs a class's code")
def test_none_of_the_users_code_runs(session, base):
    code = f"""
import pandas as pd
_calls = []
def _trap(*_): _calls.append(1); raise RuntimeError
class Meta(type): pass
class Hostile({base}): pass
value, numbers = Hostile(), iter([1, 2])
held = [value]
def f(x=value): pass
for _name in ("__repr__", "__len__", "__iter__", "__getattr__", "__eq__", "__hash__", "__bool__"):
    setattr(Hostile, _name, _trap); setattr(Meta, _name, _trap)
Hostile.shape = property(_trap)
"""
    assert {"value", "held", "numbers", "f"} <= changes(session.run(code)).keys()
    assert changes(session.run("value, held, numbers, f\npass")) == {}
    session.variables()
    assert printed(session, "_calls, list(numbers)") == "([], [1, 2])"


def test_tracking_holds_no_references(session):
    run_ok(session, "import numpy as np, sys, weakref\na, b = np.zeros(3), np.zeros(3)\nref = weakref.ref(b)")
    run_ok(session, "new = np.zeros(3)\nassert sys.getrefcount(a) == sys.getrefcount(new)\ndel b\nassert ref() is None")


def test_the_report_is_bounded(session):
    result = session.run("globals().update({f'v{n}': 'x' * 10**4 for n in range(150)})")
    assert len(result.variables) == 100
    assert 150 in numbers(told(result, "cell"))
    assert max(len(each.summary) for each in result.variables) < 120


def test_tables_of_other_libraries_and_wide_ones(session):
    code = """
import pandas as pd, polars as pl, pyarrow as pa
polar, arrow, wide = pl.DataFrame({"a": [1]}), pa.table({"a": [1]}), pd.DataFrame([range(500)])
"""
    found = changes(session.run(code))
    assert found["polar"][2] == "1 row x 1 column: a Int64"
    assert found["arrow"][2] == "1 row x 1 column: a int64"
    assert found["wide"][2].endswith("19 int64, ... 480 more")


def test_small_frames_of_every_dtype_are_compared_in_full(session):
    code = """
import pandas as pd
when = pd.date_range("2024-01-01", periods=2, tz="UTC")
columns = dict(n=pd.array([1, 2], "Int8"), t=when, c=pd.Categorical(["a", "b"]), s=["a", "b"], o=[[1], 2.5])
df = pd.DataFrame(columns, pd.MultiIndex.from_tuples([("x", 1), ("y", 2)]))
del columns, when
"""
    run_ok(session, code)
    assert changes(run_ok(session, "df.dropna(inplace=True); df.info(); df.loc['x']; df.T; df")) == {}
    for column in range(5):
        assert list(changes(run_ok(session, f"df.iloc.__setitem__((0, {column}), df.iloc[1, {column}])"))) == ["df"]


def test_a_cell_that_timed_out_reports_what_it_had_done(session):
    result = session.run("done = 1\nwhile True: pass", timeout=0.5)
    assert result.status == "timeout"
    assert changes(result) == {"done": ("created", "int", "1")}


def test_imported_names_are_not_variables(session):
    result = session.run("from math import sqrt; from pathlib import Path; root = sqrt\nclass Own: pass")
    assert sorted(each.name for each in result.variables) == ["Own", "root"]


@pytest.mark.executors("namespaces")
def test_changes_among_very_many_variables(session):
    session.run("globals().update({f'v{n}': [n] for n in range(20_000)})\ndef grow(): v3.append(0)")
    result = session.run("new = 1; v1 = 2; v2.append(3); grow(); del v4")
    changes = {each.name: each.change for each in result.variables}
    assert changes == {"new": "created", "v1": "modified", "v2": "modified", "v3": "modified", "v4": "deleted"}
