"""A cell that meets a limit is told where, and what to try. Every cell here takes a fixed amount of memory."""

import pytest

from kernelexec import BuiltInCodeExecutor
from support import cases, printed, run_ok

EARLIER = """\
import subprocess, time, numpy as np, pandas as pd
whale, krill = np.ones(60 << 17), 1
texts = pd.DataFrame({"text": pd.Series([f"{n:1000}" for n in range(10_000)], dtype=object)})
held = {"rows": [bytes(1000) + b"%d" % n for n in range(5000)]}
def größer(values):
    return np.tile(values, 9)
"""


@pytest.fixture(scope="module")
def session():
    with BuiltInCodeExecutor(max_memory=160, timeout=60) as executor:
        run_ok(opened := executor.session("s"), EARLIER)
        yield opened


def test_a_memory_kill_names_the_lines_and_the_largest_variables(session):
    for _ in range(2):  # The second time, the worker has come from a snapshot.
        result = session.run("!true\nmore = größer(whale)")
        lines = result.error.traceback.split("\n")
        assert [line.strip() for line in lines[1:5]] == [
            f'File "<cell {result.execution_count}>", line 2, in <module>',
            "more = größer(whale)",
            'File "<cell 1>", line 6, in größer',
            "return np.tile(values, 9)",
        ]
        assert lines[-2] == "Largest variables before this cell: whale 60 MB, texts 10 MB, held 5 MB."


def test_a_cell_that_ends_over_the_limit_is_told_which_line_took_the_memory(session):
    code = "small = 1\nlarge = b'x' * (120 << 20)"
    result = session.run(code)
    assert result.status == "out_of_memory" and "large = b'x' * (120 << 20)" in result.errors


def test_a_timeout_in_native_code_names_the_line(session):
    result = session.run("krill = 2\nsum(range(10**12))", timeout=0.5)
    assert result.status == "timeout" and "line 2, in <module>\n    sum(range(10**12))\nTimeout" in result.errors
    assert printed(session, "krill") == "1"


@pytest.mark.parametrize(
    ("code", "advice"),
    cases(
        loop=("while True: pass", "loop ends"),
        sleep=("time.sleep(60)", "only waiting"),
        command=("!sleep 60", "had not ended"),
        background=("subprocess.run('sleep 60 &', shell=True, capture_output=True)", "With `&` alone"),
        rows=("texts.apply(lambda row: sum(range(10**6)), axis=1)", "for each row"),
    ),
)
def test_the_advice_after_a_timeout_fits_the_cause(session, code, advice):
    assert advice in session.run(code, timeout=0.5).error.traceback.split("\n")[-1]


@pytest.mark.parametrize(
    ("code", "advice"),
    cases(
        join=("keys = pd.DataFrame({'k': [1] * 6000}); keys.merge(keys, on='k')", "duplicated()"),
        csv=("open('a.csv', 'w').writelines(['1,2,3,4\\n' * 10**5] * 100); pd.read_csv('a.csv')", "usecols="),
    ),
)
def test_the_advice_after_a_memory_kill_fits_the_cause(session, code, advice):
    assert advice in session.run(code).error.traceback.split("\n")[-1]
