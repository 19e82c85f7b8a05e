"""A cell's `preview`, which shows a document as its reader will see it."""

from __future__ import annotations

import builtins
import io
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernelexec_kernel.documents import workbooks
from kernelexec_kernel.text import quote

_COMPONENTS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "calc"),
    **dict.fromkeys((".docx", ".doc", ".odt", ".rtf"), "writer"),
    **dict.fromkeys((".pptx", ".ppt", ".odp"), "impress"),
}
_USUAL_PAGES, _MOST_PAGES, _SEARCHED_PAGES, _MOST_NAMED = 4, 20, 200, 5
_LONGEST_SIDE = 1200
# A square with a space on each side is a bullet. ReportLab draws one for each letter that its standard fonts lack.
_BOXES = re.compile(r"\w*(?:[\0\ufffd]|■(?=[\w■])|(?<=\w)■)[\w■\0\ufffd]*")
# LibreOffice would trust the values in the file, and XlsxWriter saves 0 for every formula.
_ALWAYS_CALCULATE = """<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Office.Calc/Formula/Load">
<prop oor:name="OOXMLRecalcMode"><value>0</value></prop><prop oor:name="ODFRecalcMode"><value>0</value></prop>
</item></oor:items>"""


def install() -> None:
    """As a builtin it is no variable to list or save, and gives way to any of the same name."""
    vars(builtins)["preview"] = preview


def preview(path: str | os.PathLike[str], pages: int | Iterable[int] | None = None) -> None:
    """Shows pages of a PDF or an office file as pictures, and lists a workbook's formula errors.

    `pages` is a number or several, from 1. By default they are the first few, or the first of each sheet.
    """
    source = Path(path)
    suffix = source.suffix.lower()
    if suffix != ".pdf" and suffix not in _COMPONENTS:
        raise ValueError(f"preview() shows .pdf, {', '.join(_COMPONENTS)} files, and not {quote(source.name)}")
    source.open("rb").close()  # LibreOffice would not say what is wrong.
    if suffix == ".pdf":
        return _show(source, pages, is_workbook=False)
    is_workbook = _COMPONENTS[suffix] == "calc"
    if suffix in (".xlsx", ".xlsm") and not shutil.which("soffice"):
        print(f"{_formula_errors(source)} Only the values saved in the file were checked.")
        return print(f"To calculate formulas and show pages, {_what_to_install(source)}.")
    with tempfile.TemporaryDirectory() as folder:
        if is_workbook:
            print(_formula_errors(_convert(source, "xlsx", Path(folder))))
        return _show(_convert(source, "pdf", Path(folder)), pages, is_workbook=is_workbook)


def _what_to_install(source: Path) -> str:
    return f"the host needs LibreOffice (the system package libreoffice-{_COMPONENTS[source.suffix.lower()]})"


def _convert(source: Path, kind: str, folder: Path) -> Path:
    if not shutil.which("soffice"):
        raise RuntimeError(f"To show {quote(source.name)}, {_what_to_install(source)}. A PDF can be shown without it.")
    profile, made = folder / "profile", folder / f"{source.stem}.{kind}"
    (profile / "user").mkdir(parents=True, exist_ok=True)
    (profile / "user/registrymodifications.xcu").write_text(_ALWAYS_CALCULATE)
    options = [f"-env:UserInstallation={profile.as_uri()}", "--headless", "--convert-to", kind, "--outdir", str(folder)]
    ended = subprocess.run(["soffice", *options, source.absolute()], stdin=subprocess.DEVNULL, capture_output=True)
    if not made.exists():
        raise RuntimeError(
            f"LibreOffice could not convert {quote(source.name)} (exit code {ended.returncode}). "
            f"Either the file is damaged, or {_what_to_install(source)}."
        )
    return made


def _formula_errors(workbook: Path) -> str:
    from openpyxl.utils import get_column_letter

    places: dict[tuple[str, object], list[str]] = {}
    with workbook.open("rb") as file:
        for sheet in workbooks.read_xlsx(file):
            for cell in (each for each in sheet.cells if each.is_error):
                places.setdefault((sheet.name, cell.value), []).append(f"{get_column_letter(cell.column)}{cell.row}")
    lines = [f"{error} in sheet {quote(name)}: {_some(cells)}." for (name, error), cells in places.items()]
    if any(error == "#NAME?" for _, error in places):
        lines.append("#NAME? may also be a function that only a recent Excel has.")
    return "\n".join(lines) or "No formula errors."


def _show(pdf: Path, pages: int | Iterable[int] | None, *, is_workbook: bool) -> None:
    from IPython.display import Image, display

    try:
        import pypdfium2
    except ImportError:
        raise RuntimeError("To show pages, preview() needs pypdfium2, which kernelexec[analysis] has.") from None
    with pypdfium2.PdfDocument(pdf.read_bytes()) as document:
        document.init_forms()
        count = len(document)
        if pages is None:
            starts = [mark.get_dest().get_index() + 1 for mark in document.get_toc(1)] if is_workbook else []
            pages = (starts if len(starts) > 1 and count > _USUAL_PAGES else range(1, count + 1))[:_USUAL_PAGES]
        chosen = list(pages) if isinstance(pages, Iterable) else [pages]
        if len(chosen) > _MOST_PAGES or any(number not in range(1, count + 1) for number in chosen):
            raise ValueError(f"pages takes up to {_MOST_PAGES} numbers from 1 to {count}, such as pages=[1]")
        if chosen:
            print(f"Page{'s' if len(chosen) > 1 else ''} {', '.join(map(str, chosen))} of {count}:")
        for number in chosen:
            page, picture = document[int(number) - 1], io.BytesIO()
            page.render(scale=_LONGEST_SIDE / max(page.get_size())).to_pil().save(picture, "PNG")
            display(Image(picture.getvalue()))
        _report_boxes(document)


def _report_boxes(document: Any) -> None:
    import pypdfium2.raw

    found = {}
    for index in range(min(len(document), _SEARCHED_PAGES)):
        page = document[index].get_textpage()
        # The page's text as a whole leaves out the characters that have no glyph.
        codes = (pypdfium2.raw.FPDFText_GetUnicode(page, place) for place in range(page.count_chars()))
        if boxes := _BOXES.search("".join(map(chr, codes))):
            found[str(index + 1)] = re.sub("[\0\ufffd]", "■", boxes[0][:30])
    if found:
        print(
            f"Letters seem to be drawn as boxes on page {_some(list(found))}, as in {next(iter(found.values()))!r}. "
            "Use a font that has them."
        )


def _some(items: list[str]) -> str:
    listed = ", ".join(items[:_MOST_NAMED])
    return f"{listed} and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else listed
