"""Reads a workbook's sheets a row at a time, in little memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple


class Cell(NamedTuple):
    row: int
    column: int
    """Both count from 1."""
    value: object
    is_error: bool


class Sheet(NamedTuple):
    name: str
    is_hidden: bool
    cells: Iterator[Cell]
    """These are the cells that have a value. The text of one may be a stand-in, and a date may be a number."""


def read_xlsx(file: IO[bytes]) -> list[Sheet]:
    # `load_workbook` would first read all strings and styles, and any sheet that does not declare its size.
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.worksheet._reader import WorkSheetParser

    book = ExcelReader(file, read_only=True, keep_links=False)
    book.read_manifest()
    book.read_workbook()

    def cells(member: str) -> Iterator[Cell]:
        with book.archive.open(member) as source:
            for _, row in WorkSheetParser(source, defaultdict(lambda: "text"), data_only=True).parse():
                filled = (each for each in row if each["value"] is not None)
                yield from (Cell(it["row"], it["column"], it["value"], it["data_type"] == "e") for it in filled)

    found = (each for each in book.parser.find_sheets() if "chartsheet" not in each[1].Type)
    return [Sheet(sheet.name, sheet.state != "visible", cells(link.target)) for sheet, link in found]


def read_xls(file: IO[bytes]) -> list[Sheet]:
    """Reads the format of Excel 2003, which has to be loaded whole."""
    import xlrd

    def cells(sheet: Any) -> Iterator[Cell]:
        for number, row in enumerate(sheet.get_rows(), 1):
            filled = ((column, each) for column, each in enumerate(row, 1) if each.value != "")
            yield from (Cell(number, column, it.value, it.ctype == xlrd.XL_CELL_ERROR) for column, it in filled)

    book = xlrd.open_workbook(file_contents=file.read())
    return [Sheet(sheet.name, bool(sheet.visibility), cells(sheet)) for sheet in book.sheets()]
