"""Scripts, checks, stale values, reruns and peeks work alike on every executor. `tests/lineage` has the hard cases."""

import asyncio

import pytest

from kernelexec import NotFoundError, OptionError, RerunError, Stale
from support import printed, run_ok, told

pytestmark = pytest.mark.also_remote

CELLS = [
    "numbers = [int(line) for line in open('n.txt')]",
    "other = object()",
    "factor = 2",
    "total = sum(numbers) * factor; open('total.txt', 'w').write(str(total))",
]


@pytest.fixture
def analysis(session):
    session.write_file("n.txt", "1\n2\n")
    for code in CELLS:
        run_ok(session, code)
    return session


def test_from_a_corrected_upload_to_a_verified_result(analysis):
    script = analysis.script(variable="total")
    assert (script.cells, script.inputs, script.requirements) == ([1, 3, 4], ["n.txt"], [])
    assert [cell.source for cell in script.to_notebook().cells][-1].endswith(CELLS[-1])
    other = printed(analysis, "id(other)")

    analysis.write_file("n.txt", "5\n2\n")
    assert analysis.stale() == [
        Stale(name=name, kind=kind, cause="'n.txt' was replaced")
        for name, kind in [("numbers", "variable"), ("total", "variable"), ("total.txt", "file")]
    ]
    check = analysis.verify(variable="total")
    assert not check.matches and "6" in check.differences[0] and "n.txt" in check.differences[-1]

    assert [result.execution_count for result in analysis.rerun()] == [1, 4]
    assert analysis.verify(file="total.txt").matches and analysis.read_file("total.txt") == b"14"
    result = run_ok(analysis, "id(other)")
    assert result.output.strip() == other and "1, 4" in told(result, "rerun")


def test_an_edit_is_all_or_nothing_and_can_be_undone(analysis):
    with pytest.raises(RerunError, match=r"cell 4 failed(?s:.*)factor"):
        analysis.rerun({3: "fact = 3"})
    assert analysis.peek("total, 'fact' in globals()").output == "(6, False)\n"
    analysis.rerun({3: "factor = 3"})
    assert (analysis.get_variable("total"), analysis.read_file("total.txt")) == (9, b"9")
    assert "factor = 3" in analysis.script(cell=4).code
    analysis.undo()
    assert (analysis.get_variable("total"), analysis.read_file("total.txt")) == (6, b"6")
    assert "factor = 2" in analysis.script(file="total.txt").code


def test_a_peek_leaves_no_trace(analysis):
    assert analysis.peek("numbers.clear(); open('n.txt', 'w').close(); total").output == "6\n"
    assert analysis.peek("import os; os._exit(3)").status == "crashed"
    result = run_ok(analysis, "numbers, open('n.txt').read()")
    assert (result.output, result.execution_count, result.notices) == ("([1, 2], '1\\n2\\n')\n", 5, [])


def test_an_unknown_target_gets_the_near_match(executor, analysis):
    for target, near in [
        ({"variable": "totl"}, "'total'"),
        ({"file": "totals.txt"}, "'total.txt'"),
        ({"cell": 9}, "4"),
    ]:
        with pytest.raises(NotFoundError, match=near):
            analysis.script(**target)
    with pytest.raises(NotFoundError, match="Cell 9"):
        asyncio.run(executor.async_session(analysis.session_id).rerun({9: "1"}))
    for target in ({}, {"variable": "total", "cell": 1}):
        with pytest.raises(OptionError, match="exactly one"):
            analysis.verify(**target)
