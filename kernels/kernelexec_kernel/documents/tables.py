"""Works out from the start of a file what it takes to read it, in pandas' terms. Where it is unsure, it is silent."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, Any

from kernelexec_kernel.documents import workbooks
from kernelexec_kernel.text import quote

_TABLES = (".csv", ".tsv", ".tab", ".psv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls")
_TEXTS = (".txt", ".dat", ".json", ".jsonl", ".md", ".log")
_SAMPLE_BYTES, _CHECKED_BYTES = 2**17, 2**25
_SAMPLE_ROWS, _SHEET_ROWS, _MOST_SHEETS = 1000, 40, 12
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950"]

_NUMBER = re.compile(r"[-+(]?[$€£]? ?[\d.,]*\d ?[%€)]?")
_YEAR = re.compile(r"(19|20)\d\d(\.0)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+)(,\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")

Rows = Sequence[Sequence[str]]


def describe(path: str) -> Iterator[str]:
    """Yields each way in which a file departs from what `read_csv` or `read_excel` assumes."""
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if suffix not in _TABLES + _WORKBOOKS + _TEXTS or not os.path.isfile(path):
        return
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    with opener(path, "rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(0)
        if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            sheets = workbooks.read_xlsx(file) if start.startswith(b"PK") else workbooks.read_xls(file)
            if suffix not in _WORKBOOKS:
                yield "really an Excel workbook"
            yield from _describe_sheets(sheets)
            return
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        if not start or (b"\0" in start and not marked):
            return
        words = [] if marked else _words_outside_utf8(file)
    encoding = _guess_encoding(words) if words else marked or "utf-8"
    text = start.decode(encoding or "latin-1", "replace").removeprefix("\ufeff")
    is_markup = text.lstrip().startswith("<")
    if suffix in _WORKBOOKS:
        yield "really HTML or XML" if is_markup else "really text"
    if marked:
        yield f"encoding={marked!r}"
    elif words:
        yield "not UTF-8"
        if encoding:  # It is a guess, which a reader can judge by an example.
            example = max(words, key=lambda word: sum(byte > 127 for byte in word))
            yield f"encoding={encoding!r} gives {example.decode(encoding, 'replace')[:24]!r}"
    if suffix in (*_TABLES, *_WORKBOOKS, ".txt", ".dat") and not is_markup:
        yield from _describe_text(text, is_whole=len(start) < _SAMPLE_BYTES, is_table=suffix in _TABLES)


def _words_outside_utf8(file: IO[bytes]) -> list[bytes]:
    """Returns the fields that are not ASCII in the first block that is not UTF-8. Figures would only drown them."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    # A block ends with its line, so that no letter is cut.
    while (block := file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)) and file.tell() <= _CHECKED_BYTES:
        try:
            decoder.decode(block, final=len(block) < _SAMPLE_BYTES)
        except UnicodeDecodeError:
            return list(dict.fromkeys(each for each in re.split(rb'[,;\t\r\n"]', block) if not each.isascii()))[:200]
    return []


def _guess_encoding(words: list[bytes]) -> str | None:
    sample = b" ".join(words)
    if not re.search(rb"[\x80-\xff]{4}", sample):  # Detectors cannot tell Latin alphabets apart by a few accents.
        return "cp1252"
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        return None
    best = from_bytes(sample, cp_isolation=_OTHER_SCRIPTS).best()
    return best.encoding if best else None


def _describe_text(text: str, *, is_whole: bool, is_table: bool) -> Iterator[str]:
    # `csv.Sniffer` gives up at a title, and takes decimal commas for separators.
    readings = {each: _read_rows(text, each, is_whole=is_whole) for each in "\t;|," if each in text}
    if not readings:
        return
    separator = max(readings, key=lambda each: _regular_rows(readings[each]))
    rows = readings[separator]
    regular, filled = _regular_rows(rows), sum(map(any, rows))
    if regular < (max(2, filled / 3) if is_table else max(3, filled * 0.9)):
        return
    if separator != ",":
        yield f"sep={separator!r}"
    above = _rows_above_header(rows)
    if any(rows[:above]):  # pandas skips empty lines by itself.
        yield f"header below other lines: skiprows={above}"
    elif any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in rows[above]) and not _is_header(rows[above]):
        yield "perhaps no header"
    body = list(filter(any, rows[above + 1 :]))
    if body and all(len(row) == len(rows[above]) + 1 and not row[-1] for row in body):
        yield "rows end with a separator: index_col=False"  # Or pandas shifts every label by a column.
    if "," in "".join(itertools.chain(*body)):  # pandas reads any other number as it is.
        yield from _describe_numbers(body)


def _read_rows(text: str, separator: str, *, is_whole: bool) -> Rows:
    rows = itertools.islice(csv.reader(io.StringIO(text, newline=""), delimiter=separator), _SAMPLE_ROWS)
    return [list(map(str.strip, row)) for row in rows][: None if is_whole else -1]


def _regular_rows(rows: Rows) -> int:
    """Counts the rows that have the usual width, of those with several fields."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _rows_above_header(rows: Rows) -> int:
    """Returns the place of the first row that is about as full as the table's, if that looks like a header, or 0."""
    counts = [sum(map(bool, row)) for row in rows]
    width = min(sorted(counts)[-2:], default=0)  # One row may have a remark beside it.
    for index, (row, count) in enumerate(zip(rows, counts)):
        is_beside_index = count == width - 1 > 1 and not row[0]
        if count and (count >= 0.75 * width or is_beside_index):
            return index if _is_header(row) else 0
    return 0


def _is_header(row: Sequence[str]) -> bool:
    return not any(_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in row)


def _describe_numbers(rows: Rows) -> Iterator[str]:
    commas, points, either = list[str](), list[str](), list[str]()
    for column in itertools.zip_longest(*rows, fillvalue=""):
        cells = [cell for cell in column if any(map(str.isdigit, cell))]
        numbers = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell) or _DECIMAL_POINT.fullmatch(cell)]
        for cell in numbers if len(numbers) >= 0.8 * len(cells) else ():
            if not _DECIMAL_POINT.fullmatch(cell):
                commas.append(cell)
            else:
                (either if _DECIMAL_COMMA.fullmatch(cell) else points).append(cell)
    has_dates = any(_DOTTED_DATE.fullmatch(cell) for row in rows for cell in row)
    if not points and any("," in cell for cell in commas):
        yield "decimal=','"
        if grouped := next((cell for cell in commas + either if re.search(r"[.\s]", cell)), None):
            # With thousands='.', pandas reads 01.02.2024 as a number.
            yield "thousands='.'" if "." in grouped and not has_dates else f"numbers such as {grouped!r}"
    elif odd := next((cell for cell in commas + points + either if "," in cell), None):
        yield f"numbers such as {odd!r}"


def _describe_sheets(sheets: list[workbooks.Sheet]) -> Iterator[str]:
    for index, sheet in enumerate(sheets[:_MOST_SHEETS]):
        rows: list[list[str]] = [[] for _ in range(_SHEET_ROWS)]
        for cell in itertools.takewhile(lambda cell: cell.row <= _SHEET_ROWS, sheet.cells):
            rows[cell.row - 1] += [""] * (cell.column - 1 - len(rows[cell.row - 1])) + [str(cell.value).strip()]
        remarks = ["hidden"] if sheet.is_hidden else []
        if above := _rows_above_header(rows):
            remarks.append(f"header in row {above + 1}: skiprows={above}")
        lead = "" if index else "sheet " if len(sheets) == 1 else f"{len(sheets)} sheets: "
        if remarks or len(sheets) > 1:
            yield lead + quote(sheet.name) + (f" [{', '.join(remarks)}]" if remarks else "")
    if len(sheets) > _MOST_SHEETS:
        yield "..."
