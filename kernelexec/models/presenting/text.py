"""The account of a cell that a model reads."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kernelexec.errors import OptionError
from kernelexec.models.displays import Image
from kernelexec.models.files import FileChange
from kernelexec.models.outcome import ErrorInfo, Outcome, finding_lines
from kernelexec.models.variables import VariableChange
from kernelexec_kernel.text import ends, quote

_LEFT_OUT = "[More was cut]"
_SHORTEST_USEFUL = 100
"""With fewer characters than this, a section is little but its label and the mark of the cut."""
MAX_CHARS = 20_000

_NO_OUTPUT = "The code ran and gave no output."
_STATES = {
    "kept": "",
    "rolled_back": "The variables were rolled back to what they were before this cell.",
    "lost": "The kernel was restarted: variables and imports from before that are gone.",
}


@dataclass(frozen=True, eq=False)
class Section:
    text: str
    rank: int
    """Lower ranks are given room first."""
    share: float = 0
    """This is the part of the remaining room that it may take before the rest is shared evenly."""


def cut(text: str, limit: int) -> str:
    """Returns at most `limit` characters: the head and the tail, with a mark between them."""
    if len(text) <= limit:
        return text
    mark = "\n[… {} characters cut …]\n"
    longest_mark = len(mark.format(len(text)))
    if limit < 2 * longest_mark:
        return f"{text[: limit - 1]}…"
    kept = limit - longest_mark
    head, tail = ends(text[: kept - kept // 2], text[-(kept // 2) :])
    return head + mark.format(len(text) - len(head) - len(tail)) + tail


def fit(sections: Sequence[Section], limit: int) -> str:
    """Returns the sections in their order, each starting a line, in at most `limit` characters."""
    sections = [section for section in sections if section.text]
    if sum(len(section.text) + 1 for section in sections) - 1 <= limit:
        return "\n".join(section.text for section in sections)
    ranked = sorted(sections, key=lambda section: section.rank)
    sizes = _allot(ranked, limit)
    ending = []
    spare = limit - len(_LEFT_OUT) - 1
    if len(sizes) < len(ranked) and spare >= _least(ranked[0]):
        sizes, ending = _allot(ranked, spare), [_LEFT_OUT]
    return "\n".join([*(cut(section.text, sizes[section]) for section in sections if section in sizes), *ending])


def _least(section: Section) -> int:
    return min(len(section.text), _SHORTEST_USEFUL)


def _allot(ranked: Sequence[Section], limit: int) -> dict[Section, int]:
    """Returns how many characters each section gets. Those for which there is no room are missing."""
    sizes = {ranked[0]: min(_least(ranked[0]), limit)}
    room = limit - sizes[ranked[0]]

    def grow(section: Section, most: int) -> None:
        nonlocal room
        extra = min(len(section.text) - sizes[section], most)
        sizes[section] += extra
        room -= extra

    for section in ranked:
        if section not in sizes:
            if _least(section) >= room:
                break
            sizes[section] = _least(section)
            room -= sizes[section] + 1
        grow(section, int(room * section.share))
    # Smallest need first, so that what a short section leaves goes to the long ones.
    by_need = sorted(sizes, key=lambda section: len(section.text) - sizes[section])
    for done, section in enumerate(by_need):
        grow(section, room // (len(by_need) - done))
    return sizes


def to_text(
    result: Outcome,
    max_chars: int = MAX_CHARS,
    *,
    notes: Sequence[str] = (),
    attached: Collection[int] | None = None,
) -> str:
    """Returns a model's text, which is never blank. `notes` join the notices; `attached` numbers the images, from 1."""
    check_count("max_chars", max_chars, least=1)
    frames, reason = _split(result.error) if result.error else ("", "")
    images = (_image(number, image, attached) for number, image in enumerate(result.images, 1))
    output, variables = _condensed(result)
    sections = [
        Section(_trimmed(output), rank=4),
        Section(_labelled("stderr", [result.stderr]), rank=6),
        Section(frames, rank=3, share=0.3),
        Section(reason, rank=0, share=0.25),
        Section(_status(result), rank=1),
        Section(_labelled("Output from earlier cells' background work", [result.background_output]), rank=9),
        Section("\n".join(images), rank=5),
        Section(_labelled("Variables", variables), rank=8),
        Section(_labelled("Files", map(describe_file, result.files)), rank=7),
        Section("\n".join(finding_lines(result)), rank=3, share=0.5),
        Section("\n".join(f"Note: {notice}" for notice in (*result.notices, *notes)), rank=2, share=0.75),
    ]
    if not any(section.text for section in sections):
        sections = [Section(_NO_OUTPUT, rank=0)]
    # A lone surrogate cannot be sent as UTF-8.
    return fit(sections, max_chars).encode(errors="replace").decode()


def check_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise OptionError(f"Invalid {name}={value!r}: it should be a whole number, at least {least}")


def describe_status(result: Outcome) -> str:
    """Returns a line on how the cell ended, which is empty when all went well."""
    return f"{_failure(result)} {_STATES[result.state]}".strip()


def _failure(result: Outcome) -> str:
    return "" if result.status == "ok" else f"Status: {result.status} (exit code {result.exit_code})."


def describe_variable(variable: VariableChange) -> str:
    kind = f" ({variable.type})" if variable.type else ""
    summary = f": {variable.summary}" if variable.summary else ""
    return _one_line(f"{variable.change} {variable.name}{kind}{summary}")


def describe_file(file: FileChange) -> str:
    is_plain = file.path.isprintable() and quote(file.path) == repr(file.path)
    path = file.path if is_plain else quote(file.path)
    return f"{file.change} {path}" + ("" if file.change == "deleted" else f" ({file.size:,} bytes)")


def _condensed(result: Outcome) -> tuple[str, Iterable[str]]:
    """Returns the output and the lines on variables, as a model reads them."""
    if result.condensed is None:
        return result.output, map(describe_variable, result.variables)
    output = result.output
    for text, short in sorted(result.condensed.replacements.items(), key=lambda pair: -len(pair[0])):
        if "\n" in text:
            output = output.replace(text, short)
        elif text:  # So short a text may also be a part of some other line.
            output = "\n".join(short if line == text else line for line in output.split("\n"))
    return output, map(_one_line, result.condensed.variables)


def _trimmed(output: str) -> str:
    """Returns the output without blank lines around it. A table's last row keeps its empty cells."""
    output = output.strip("\n")
    return output if output.strip() and "\t" in output.rpartition("\n")[2] else output.rstrip()


def _status(result: Outcome) -> str:
    """Returns what the error and the notices have not said already."""
    error = result.error
    is_explained = error and (
        result.status != "error" or result.exit_code == 1 or f" {result.exit_code}" in error.value
    )
    status = "" if is_explained else _failure(result)
    is_told = result.state == "rolled_back" and "rolled_back" in result.notice_kinds.values()
    return f"{status} {'' if is_told else _STATES[result.state]}".strip()


def _image(number: int, image: Image, attached: Collection[int] | None) -> str:
    """Returns the lines for an image. A model that gets the picture needs only to know which one it is."""
    if attached and number in attached:
        title = image.chart and image.chart.title
        return f"Image {number}" + (f": {_one_line(title)}" if title else "")
    summary = f": {image.chart.summary()}" if image.chart else ""
    return f"Image {number} ({image.width}x{image.height}{'' if attached is None else ', not attached'}){summary}"


def _split(error: ErrorInfo) -> tuple[str, str]:
    """Returns the traceback's frames, and its end, which says what went wrong."""
    traceback = error.traceback.rstrip()
    reason = f"{error.name}: {error.value}".rstrip() if error.value else error.name
    start = traceback.rfind(reason)
    if start < 0:
        # The traceback may word the error differently, as it does a SyntaxError.
        start = f"\n{traceback}".rfind(f"\n{error.name}")
    if start < 0:
        return traceback, reason
    start = traceback.rfind("\n", 0, start) + 1
    return traceback[:start].rstrip(), traceback[start:]


def _labelled(label: str, lines: Iterable[str]) -> str:
    body = "\n".join(lines).rstrip()
    return f"{label}:\n{body}" if body else ""


def _one_line(text: str) -> str:
    return " ".join(text.split())
