"""A session's cells and their outputs as a notebook, which runs in plain Jupyter."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.languages.sql import SQL
from kernelexec.lineage import rendering
from kernelexec.lineage.steps import Step
from kernelexec.models.lineage import PLAIN_JUPYTER
from kernelexec.session.journal import MAX_JOURNAL_BYTES, Journal, Record

if TYPE_CHECKING:
    from nbformat import NotebookNode

_MARKS = {"undone": "This cell was undone.", "rolled-back": "This cell was rolled back."}
_OWN_MAGICS = re.compile(r"^[ \t]*(?=%script\b)", re.MULTILINE)


def to_notebook(journal: Journal, renderer: rendering.Renderer) -> "NotebookNode":
    import nbformat  # Slow to import.

    places = {step.cell: index for index, step in enumerate(renderer.graph.steps) if step.kind == "cell"}
    cells: list[Record] = []
    for index, record in enumerate(journal.cells(), 1):
        cells += _cells(index, record, _source(record, renderer, places.get(record["cell"])))
    added = (each["source"] for each in cells if each["cell_type"] == "code")
    if setup := rendering.setup_for(added, rendering.IN_NOTEBOOKS):
        fields: Record = {"execution_count": None, "metadata": {}, "source": setup, "outputs": []}
        cells.insert(0, {"id": "setup", "cell_type": "code", **fields})
    if cells and journal.is_full:
        note = f"Later cells are missing: the record stopped at {MAX_JOURNAL_BYTES >> 20} MB."
        cells.append({"id": "end", "cell_type": "markdown", "metadata": {}, "source": note})
    notebook: NotebookNode = nbformat.from_dict(
        {"nbformat": 4, "nbformat_minor": 5, "metadata": PLAIN_JUPYTER, "cells": cells}
    )
    return notebook


def _source(record: Record, renderer: rendering.Renderer, index: int | None) -> str:
    language, code = record["language"], record["code"]
    if language in (SQL, "bash"):
        return renderer.as_python(Step(cell=record["cell"], language=language, family=language, code=code))
    if language != PYTHON:
        return str(code)
    tables = [] if index is None else renderer.tables_for(index)
    return "\n".join([*tables, _OWN_MAGICS.sub("# ", renderer.relative(code))])


def _cells(index: int, record: Record, source: str) -> Iterator[Record]:
    inputs = [_variable(*each) for each in record["variables"].items()]
    inputs += [f"the file {_code_span(path)}" for path in dict.fromkeys(record["files"])]
    if inputs:
        note = f"The host application supplied these here, and no cell makes them: {', '.join(inputs)}."
        yield {"id": f"inputs-{index}", "cell_type": "markdown", "metadata": {"tags": ["host-inputs"]}, "source": note}
    marks, language = list(dict.fromkeys(record["marks"])), record["language"]
    notes = [{"output_type": "stream", "name": "stderr", "text": f"{_MARKS[it]}\n"} for it in marks if it in _MARKS]
    # Running the notebook again should arrive where the session did.
    tags = [*marks, "skip-execution"] if notes or language not in (PYTHON, SQL, "bash") else marks
    yield {
        "id": f"cell-{index}",
        "cell_type": "code",
        "execution_count": record["cell"],
        "metadata": {"tags": tags, "kernelexec": {"language": language}},
        "source": source,
        "outputs": record["outputs"] + notes,
    }


def _variable(name: str, kind: str) -> str:
    return f"{_code_span(name)} ({kind if kind.isalnum() else _code_span(kind)})"


def _code_span(text: str) -> str:
    """Returns Markdown that shows `text` as it is. Nothing in a code span is a link, a picture, HTML or TeX."""
    if not text or not text.isprintable() or text != text.strip("` "):
        text = repr(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text}{fence}"
