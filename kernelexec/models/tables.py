"""Tables as data, for a front end."""

from typing import Any, Self

from pydantic import Field, model_validator

from kernelexec.models.base import Model


class TablePage(Model):
    """Some rows of a table, in JSON's types."""

    columns: list[str] = Field(fail_fast=True)
    """A distinct name for each column. A DataFrame's index comes first, unless it only counts the rows."""
    rows: list[list[Any]] = Field(fail_fast=True, repr=False)
    """Each row's values. A missing one is None. Dates are ISO 8601 text, and decimals and infinities are text too."""
    offset: int = 0
    """How many rows come before these."""
    total_rows: int | None
    """How many rows the whole table has. This is None only for a SQL result that has more than were fetched."""

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("each row should have a value for each column")
        return self
