"""What a model is told of an upload, and what `preview` shows of a document."""

import gzip
import io
import shutil
import zipfile

import openpyxl
import pytest

from kernelexec_kernel.documents import tables

GERMAN = "Stadt;Umsatz\nKöln;1,5\nMünchen;2,5\n"
PLAIN = "shop,city,total\n1,Oslo,2.5\n2,Rome,3.5\n"


def workbook(hidden=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def announced(result):
    return [text for text in result.notices if result.notice_kinds[text] == "added_files"]


TABLE = [["shop", 2023, 2024], ["a", 1, 2], ["b", 3, 4]]
FORMS = {
    "plain.csv": (PLAIN, ""),
    "marked.csv": (PLAIN.encode("utf-8-sig"), ""),
    "index.csv": (",a,b\n0,x,y\n1,z,w\n", ""),
    "blank_first.csv": ("\n\n" + PLAIN, ""),
    "lists.csv": ("id,tags\n1,a;b;c\n2,d;e;f\n", ""),
    "one_column.csv": ("name\nAnn\nBo\n", ""),
    "prose.txt": ("Well, hello.\nIt rains.\nYes, it does; a lot.\nOh, no.\n", ""),
    "german.csv": (GERMAN.encode("cp1252"), "not UTF-8, encoding='cp1252' gives 'Köln', sep=';', decimal=','"),
    "russian.csv": (
        "город,сумма\nМосква,1\nНовосибирск,2\n".encode("cp1251"),
        "not UTF-8, encoding='cp1251' gives 'Новосибирск'",
    ),
    "japanese.csv": (
        "店舗,売上\n東京の本店,1\nおおさか,2\n".encode("cp932"),
        "not UTF-8, encoding='cp932' gives '東京の本店'",
    ),
    "late.csv": ((PLAIN * 9000 + "3,Köln,1.0\n").encode("cp1252"), "not UTF-8, encoding='cp1252' gives 'Köln'"),
    "wide.txt": (PLAIN.replace(",", "\t").encode("utf-16"), "encoding='utf-16', sep='\\t'"),
    "title.csv": ("Sales, 2024\n\n" + PLAIN, "header below other lines: skiprows=2"),
    "padded.csv": ("Sales,,\n,,\n" + PLAIN, "header below other lines: skiprows=2"),
    "last_byte.csv": (b"a\ncaf\xe9", "not UTF-8, encoding='cp1252' gives 'café'"),
    "trailing.csv": ("a,b\n1,2,\n3,4,\n", "rows end with a separator: index_col=False"),
    "bare.csv": ("1,Oslo,2.5\n2,Rome,3.5\n", "perhaps no header"),
    "grouped.csv": ("a;b\nx;1.234,5\ny;2,5\n", "sep=';', decimal=',', thousands='.'"),
    "dated.csv": ("a;b\n01.02.2024;1.234,5\n02.02.2024;2,5\n", "sep=';', decimal=',', numbers such as '1.234,5'"),
    "either.csv": ("a;b\nx;1,234\ny;5\n", "sep=';', numbers such as '1,234'"),
    "packed.csv.gz": (gzip.compress(GERMAN.encode()), "sep=';', decimal=','"),
    "page.xls": ("<html><table></table></html>", "really HTML or XML"),
    "plain.xlsx": (workbook(Data=TABLE), ""),
    "book.csv": (workbook(Data=TABLE), "really an Excel workbook"),
    "messy.xlsx": (
        workbook(["Old"], Sales=[["Report"], [], *TABLE], Old=TABLE, Empty=[]),
        "3 sheets: 'Sales' [header in row 3: skiprows=2], 'Old' [hidden], 'Empty'",
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_what_it_takes_to_read_a_file(tmp_path, name):
    content, expected = FORMS[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert ", ".join(tables.describe(str(tmp_path / name))) == expected


@pytest.mark.parametrize("language", ["python", "bash"])
def test_an_unusual_upload_is_described_once_even_if_the_cell_names_it(session, language):
    files = {"a.csv": GERMAN, "b.csv": PLAIN, "charset_normalizer.py": "raise SystemExit"}
    first = session.run("# a.csv b.csv charset_normalizer.py", language, input_files=files)
    assert announced(first) == ["New in the working directory: 'a.csv' (36 B; sep=';', decimal=',')."]
    assert announced(session.run("", language, input_files=files)) == []
    session.write_file("a.csv", "a,b\nKöln,1\n".encode("cp1252"))
    assert announced(session.run("# a.csv", language)) == [
        "Replaced by a new upload: 'a.csv' (11 B; not UTF-8, encoding='cp1252' gives 'Köln')."
    ]


def test_an_upload_is_described_after_a_wake_and_in_a_fork(session):
    session.run("import sys; before = set(sys.modules)")
    session.write_file("a.xlsx", FORMS["messy.xlsx"][0])
    session.write_file("gone.csv", PLAIN)
    fork = session.fork(f"{session.session_id}-fork")
    session.hibernate()
    session.delete_file("gone.csv")
    assert "skiprows=2" in announced(fork.run("assert 'openpyxl' not in set(sys.modules) - before"))[0]
    (text,) = announced(session.run("1"))
    assert "skiprows=2" in text and "gone" not in text


def test_damaged_swollen_and_many_uploads_do_not_hold_up_the_cell(session):
    swollen = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(workbook(Data=TABLE))) as plain,
        zipfile.ZipFile(swollen, "w", 8, compresslevel=1) as made,
    ):
        for name in plain.namelist():
            made.writestr(name, plain.read(name) + (b" " * 2**27 if name == "xl/workbook.xml" else b""))
    files = {"swollen.xlsx": swollen.getvalue(), "cut.xlsx": b"PK\3\4"} | {f"{n}.csv": GERMAN for n in range(100)}
    session.run("kept = 1")
    result = session.run("kept", input_files=files)
    assert (result.status, result.state, result.stderr) == ("ok", "kept", "")
    assert "'cut.xlsx' (4 B), '0.csv' (36 B; sep" in announced(result)[0] and "and 82 more" in announced(result)[0]


PDF = """
from reportlab.pdfgen.canvas import Canvas
canvas = Canvas('r.pdf')
for text in ['Total', '■ A bullet', 'Łódź', 'Four', 'Five']:
    canvas.drawString(72, 700, text); canvas.showPage()
canvas.save(); del canvas
"""


def test_preview_shows_pages_and_finds_boxes_for_letters(session):
    result = session.run(PDF + "preview('r.pdf')")
    assert len(result.images) == 4 and "of 5" in result.output and "boxes on page 3," in result.output
    session.hibernate()
    assert len(session.run("preview('r.pdf', pages=5)").images) == 1
    assert "from 1 to 5" in session.run("preview('r.pdf', [0])").error.value
    assert session.run("preview('no.pdf')").error.name == "FileNotFoundError"
    assert session.run("preview = 7; preview").output.strip() == "7"


FORMULAS = """
import xlsxwriter
with xlsxwriter.Workbook('-a b.xlsx') as book:
    book.add_worksheet('Sums').write_row(0, 0, [1, 0, '=A1/B1', '=A1+B1'])
    book.add_worksheet('Saved').write_formula('A1', '=NA()', None, '#N/A')
"""


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_preview_calculates_a_workbooks_formulas(session):
    result = session.run(FORMULAS + "preview('-a b.xlsx')", timeout=120)
    assert "#DIV/0! in sheet 'Sums': C1." in result.output and len(result.images) == 2
    assert [each.path for each in result.files] == ["-a b.xlsx"]


def test_preview_says_what_it_lacks(session):
    result = session.run(FORMULAS + "preview('-a b.xlsx')", env={"PATH": "/nowhere"})
    assert "#N/A in sheet 'Saved': A1." in result.output and "libreoffice-calc" in result.output
