"""A session as a notebook, and as a few lines for a prompt."""

import nbformat
import pytest

from support import run_ok


def test_the_notebook_has_outputs_in_order_and_marks_what_did_not_stand(session):
    run_ok(session, "print('a'); display(1); print('b'); 2")
    run_ok(session, "import pandas as pd; pd.Series([1, 2]).plot();")
    session.run("1 / 0")
    run_ok(session, "display({'text/html': 5, 'text/plain': 'x'}, raw=True)")
    session.undo()
    session.run("1 / 0", atomic=True)
    notebook = session.to_notebook()
    nbformat.validate(notebook)
    text, chart, failed, *_ = notebook.cells
    assert [each.output_type for each in text.outputs] == ["stream", "display_data", "stream", "execute_result"]
    assert "image/png" in chart.outputs[0].data and failed.outputs[0].ename == "ZeroDivisionError"
    assert [cell.metadata.tags for cell in notebook.cells] == [
        [],
        [],
        ["raises-exception"],
        ["undone", "skip-execution"],
        ["raises-exception", "rolled-back", "skip-execution"],
    ]


@pytest.mark.slow
def test_the_notebook_survives_hibernation_and_goes_with_a_fork(make_executor, tmp_path):
    for code in ("n = 1", "n + 1"):
        with make_executor(state_dir=tmp_path) as executor:
            run_ok(executor.session("a"), code)
    with make_executor(state_dir=tmp_path) as executor:
        cells = executor.session("a").fork("b").to_notebook().cells
    assert [(cell.source, cell.execution_count) for cell in cells] == [("n = 1", 1), ("n + 1", 2)]


def test_describe_names_variables_and_files_within_its_budget(session):
    assert session.describe() == "Variables: none\nFiles: none"
    run_ok(session, "total = 42; _ = open('out.csv', 'w').write('a,b')")
    variables = "Variables:\n- total (int): 42\n  made in cell 1: total = 42"
    assert session.describe() == f"{variables}\nOutputs:\n- out.csv (3 bytes, written in cell 1)"
    run_ok(session, "globals().update({f'name_{i}': i for i in range(2000)})")
    text = session.describe(max_chars=500)
    assert len(text) <= 500 and "more: name_" in text and "Outputs:\n- out.csv" in text
