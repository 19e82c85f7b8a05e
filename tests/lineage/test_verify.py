"""A check passes what is the same, and says what differs and why."""

import pytest

from support import cases, run_ok

pytestmark = [pytest.mark.executors("namespaces"), pytest.mark.slow]

START = """import pandas as pd, numpy as np, datetime, matplotlib.pyplot as plt
df = pd.DataFrame({'a': [1.5, None], 'b': list('xy')})"""


@pytest.fixture
def session(analysis_executor, request):
    with analysis_executor.session(request.node.name) as opened:
        run_ok(opened, START)
        yield opened


@pytest.mark.parametrize(
    "code",
    cases(
        values="out = {'df': df, 'nan': float('nan'), 'array': np.eye(2), 'set': {1}, 'f': lambda: 1}",
        model="from sklearn.ensemble import RandomForestClassifier as F\n"
        "out = F(3, random_state=1).fit([[0], [1]], [0, 1])",
        figure="out = df.a.plot().figure",
        polars="import polars as pl; out = pl.DataFrame({'a': [1, None]})",
    ),
)
def test_the_same_value_matches(session, code):
    run_ok(session, code)
    assert session.verify(variable="out").differences == []


def test_time_stamps_are_no_difference(session):
    names = ("a.xlsx", "a.docx", "a.pdf", "a.svg")
    run_ok(session, "df.to_excel('a.xlsx'); df.a.plot(); plt.savefig('a.pdf'); plt.savefig('a.svg')")
    run_ok(
        session,
        "import docx; d = docx.Document(); d.core_properties.modified = datetime.datetime.now(); d.save('a.docx')",
    )
    assert [session.verify(file=name).differences for name in names] == [[]] * len(names)


@pytest.mark.parametrize(
    ("code", "target", "difference", "cause"),
    cases(
        column=("df['r'] = np.random.rand(2)", {"variable": "df"}, "`df['r']` differs in 2 of 2 rows", "no seed"),
        clock=("print(datetime.datetime.now())", {"cell": 2}, "The output has", "the clock"),
        chart=("plt.plot(np.random.default_rng().random(9));", {"cell": 2}, "Picture 1", "no seed"),
        workbook=("df.assign(r=np.random.rand(2)).to_excel('a.xlsx')", {"file": "a.xlsx"}, "sheet1.xml", "no seed"),
    ),
)
def test_a_difference_is_named_with_its_likely_cause(session, code, target, difference, cause):
    run_ok(session, code)
    check = session.verify(**target)
    assert not check.matches and difference in check.differences[0]
    assert "cell 2" in check.differences[-1] and cause in check.differences[-1]
