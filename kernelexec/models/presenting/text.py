"""The account of a cell that a model reads."""

from collections.abc import Collection, Iterable, Sequence

from kernelexec.errors import OptionError
from kernelexec.models.displays import Image
from kernelexec.models.files import FileChange
from kernelexec.models.outcome import ErrorInfo, Outcome
from kernelexec.models.presenting.budget import Section, fit
from kernelexec.models.variables import VariableChange

MAX_CHARS = 20_000

_NO_OUTPUT = "The code ran and gave no output."
_STATES = {
    "kept": "",
    "rolled_back": "The variables were rolled back to what they were before this cell.",
    "lost": "The kernel was restarted: variables and imports from before that are gone.",
}


def to_text(
    result: Outcome,
    max_chars: int = MAX_CHARS,
    *,
    notes: Sequence[str] = (),
    attached: Collection[int] | None = None,
) -> str:
    """Never blank. `notes` join the notices; `attached` numbers the images that go with the text, from 1."""
    check_count("max_chars", max_chars, least=1)
    frames, reason = _split(result.error) if result.error else ("", "")
    images = (_image(number, image, attached) for number, image in enumerate(result.images, 1))
    output, variables = _condensed(result)
    sections = [
        Section(output.rstrip().lstrip("\n"), rank=4),
        Section(_labelled("stderr", [result.stderr]), rank=6),
        Section(frames, rank=3, share=0.3),
        Section(reason, rank=0, share=0.25),
        Section(_status(result), rank=1),
        Section(_labelled("Output from earlier cells' background work", [result.background_output]), rank=9),
        Section("\n".join(images), rank=5),
        Section(_labelled("Variables", variables), rank=8),
        Section(_labelled("Files", map(describe_file, result.files)), rank=7),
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
    """Empty when all went well."""
    status = "" if result.status == "ok" else f"Status: {result.status} (exit code {result.exit_code})."
    return f"{status} {_STATES[result.state]}".strip()


def describe_variable(variable: VariableChange) -> str:
    kind = f" ({variable.type})" if variable.type else ""
    summary = f": {variable.summary}" if variable.summary else ""
    return _one_line(f"{variable.change} {variable.name}{kind}{summary}")


def describe_file(file: FileChange) -> str:
    path = file.path if file.path.isprintable() else repr(file.path)
    return f"{file.change} {path}" + ("" if file.change == "deleted" else f" ({file.size:,} bytes)")


def _condensed(result: Outcome) -> tuple[str, Iterable[str]]:
    """The output and the lines on variables, as a model reads them."""
    if result.condensed is None:
        return result.output, map(describe_variable, result.variables)
    output = result.output
    for text, short in sorted(result.condensed.replacements.items(), key=lambda pair: -len(pair[0])):
        output = output.replace(text, short) if text else output
    return output, map(_one_line, result.condensed.variables)


def _status(result: Outcome) -> str:
    """What the error and the notices have not said already."""
    error = result.error
    is_explained = error and (
        result.status != "error" or result.exit_code == 1 or f" {result.exit_code}" in error.value
    )
    status = "" if is_explained or result.status == "ok" else f"Status: {result.status} (exit code {result.exit_code})."
    is_told = result.state == "rolled_back" and any("rolled back" in notice for notice in result.notices)
    return f"{status} {'' if is_told else _STATES[result.state]}".strip()


def _image(number: int, image: Image, attached: Collection[int] | None) -> str:
    """A model that gets the picture needs only to know which one it is."""
    if attached and number in attached:
        title = image.chart and image.chart.title
        return f"Image {number}" + (f": {_one_line(title)}" if title else "")
    summary = f": {_one_line(image.chart.summary())}" if image.chart else ""
    return f"Image {number} ({image.width}x{image.height}{'' if attached is None else ', not attached'}){summary}"


def _split(error: ErrorInfo) -> tuple[str, str]:
    """The traceback's frames, and its end, which says what went wrong."""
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
