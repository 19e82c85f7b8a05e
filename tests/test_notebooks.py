"""The notebooks run as a reader would run them, on a stock kernel."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
EXPECTED = {
    "quickstart": ["Best region: West", "AttributeError", "image/png", "timeout, state: kept", "North 150"],
    "corrected-upload": ["`late` is stale", "Still stale: []", "LATE = 30", "Verified: True"],
    "best-of-n": ["Winner: ['age', 'area', 'log_age', 'root_area']", "Trunk: ['age', 'area']"],
}

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_notebook_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
@each_notebook
def test_notebook_runs(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=tmp_path, timeout=90)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text") or " ".join(output.get("data", ())) for output in outputs)
    assert [text for text in EXPECTED.get(path.stem, []) if text not in shown] == []
