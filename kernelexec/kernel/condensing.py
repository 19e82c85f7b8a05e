"""Works out what a model need not read of a cell's output and variables."""

import re
from collections.abc import Sequence

from kernelexec.kernel.messages import Reply, VariableNote
from kernelexec.models import Display
from kernelexec.models.outcome import Condensed

# What a chart's last call happens to return.
_CHART_OBJECT = re.compile(r"(?:\[|\(|array\(\[+|\{'\w+': \[)?(?:<(?:Axes|matplotlib\.|seaborn\.|BarContainer)|Text\()")
_MOST_SHORT_NOTES = 8


def condense(reply: Reply, output: str, displays: Sequence[Display], *, has_images: bool, is_kept: bool) -> Condensed:
    """`is_kept` is False if the cell's changes to variables were taken back."""
    replacements = {table: short for table, short in reply.tables if len(short) < len(table) and table in output}
    for display in displays if has_images else ():
        text = display.data.get("text/plain")
        if display.is_result and isinstance(text, str) and _CHART_OBJECT.match(text):
            replacements[text] = ""
    notes = reply.variable_notes if is_kept else []
    lines = [_describe_table(note, output) for note in notes if note.shape]
    if not (output or has_images or reply.error):  # Otherwise the code has shown what it wanted to see.
        lines += [f"{note.name}: {note.text}" for note in notes if note.text][:_MOST_SHORT_NOTES]
    return Condensed(replacements=replacements, variables=list(filter(None, lines)))


def _describe_table(note: VariableNote, output: str) -> str:
    assert note.shape
    rows, width = note.shape
    by_type: dict[str, list[str]] = {}
    if not all(re.search(rf"(?<!\w){re.escape(label)}(?!\w)", output) for label, _ in note.columns):
        for label, dtype in note.columns:
            by_type.setdefault(dtype, []).append(label if re.fullmatch(r"\w+(?: \w+)*", label) else repr(label))
    is_shown = re.search(rf"\({rows}, {width}\)|\[{rows} rows x {width} |\b{rows} entries", output)
    # A table that is small enough to print whole was most likely made to be printed.
    if not by_type and (is_shown or (output.count("\n") > rows and not note.unlisted)):
        return ""
    columns = "".join(f"; {dtype}: {', '.join(labels)}" for dtype, labels in by_type.items())
    return f"{note.name}: {rows:,} rows x {width:,} columns{columns}" + f"; {note.unlisted:,} more" * bool(
        note.unlisted
    )
