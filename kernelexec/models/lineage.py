"""Where a session's answers come from."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from kernelexec.models.base import Model

if TYPE_CHECKING:
    from nbformat import NotebookNode

PLAIN_JUPYTER = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}


class Script(Model):
    """A program that makes one of a session's results again."""

    code: str
    """Plain Python, to run in a folder that has the `inputs`."""
    cells: list[int]
    """The numbers of the cells that it is made from."""
    inputs: list[str]
    """The files that it reads, as paths for `read_file`. A file in a mount has its absolute path."""
    requirements: list[str]
    """The packages that it needs, at the session's versions, such as `pandas==3.0.1`."""
    notebook_cells: list[str] = Field(repr=False)
    """The same code, divided and written for a notebook."""

    def to_notebook(self) -> "NotebookNode":
        """Returns the script as a notebook for plain Jupyter, which `nbformat.write` or `json.dump` can save."""
        from nbformat import v4  # Slow to import.

        cells = [v4.new_code_cell(code, id=f"cell-{number}") for number, code in enumerate(self.notebook_cells, 1)]
        notebook: NotebookNode = v4.new_notebook(cells=cells, metadata=PLAIN_JUPYTER)
        return notebook


class Verification(Model):
    """Whether a result's script gave the same result in a clean sandbox."""

    matches: bool
    """Whether it did."""
    differences: list[str]
    """What differs, and then the likely causes."""


class Stale(Model):
    """A variable or a file whose input has been replaced or redefined since it was made."""

    name: str
    """The variable's or the SQL table's name, or the file's path."""
    kind: Literal["variable", "file"]
    """Which of those it is. A table counts as a variable."""
    cause: str
    """What happened to the input, such as `'sales.csv' was replaced`."""
