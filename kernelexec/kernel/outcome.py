"""From what a kernel answered to the result that the caller gets."""

import re
from collections.abc import Sequence

from kernelexec.kernel import images
from kernelexec.kernel.replies import Answer, CellReply, StopReason, VariableNote
from kernelexec.kernel.transcript import Transcript
from kernelexec.models import Display, ErrorInfo, ExecutionResult, FileChange, Finding, Image, Usage
from kernelexec.models.notices import Notice, as_fields, of_kind
from kernelexec.models.outcome import Condensed, State, Status
from kernelexec_kernel.text import BoundedText, clean, shorten

_STOPS: dict[StopReason, tuple[Status, int, str]] = {
    "timeout": ("timeout", 124, "Timeout"),
    "interrupted": ("interrupted", 130, "Interrupted"),
    "out_of_memory": ("out_of_memory", 137, "OutOfMemory"),
    "too_many_processes": ("error", 1, "TooManyProcesses"),
    "out_of_disk": ("error", 1, "OutOfDisk"),
}
_INTERRUPTIONS = ("KeyboardInterrupt", "CancelledError", "CommandFailed")
# What a chart's last call happens to return.
_CHART_OBJECT = re.compile(r"(?:\[|\(|array\(\[+|\{'\w+': \[)?(?:<(?:Axes|matplotlib\.|seaborn\.|BarContainer)|Text\()")
_MOST_SHORT_NOTES = 8


def build_result(
    answer: Answer[CellReply],
    transcript: Transcript,
    *,
    timeout: float,
    max_output: int,
    background: BoundedText,
    files: list[FileChange],
    notices: Sequence[Notice],
    state: State,
    execution_count: int,
    session_id: str,
    frames: str = "",
    advice: Sequence[str] = (),
    usage: Usage | None = None,
) -> ExecutionResult:
    """Returns the result of a cell. `frames` go before its error, and `advice` after it or else in the notices."""
    status, exit_code, error = _status_of(answer, timeout)
    if error:
        lines = (frames, error.traceback, *advice)
        error, advice = error.model_copy(update={"traceback": "\n".join(filter(None, lines))}), ()
    errors = BoundedText(max_output)
    errors.extend(*transcript.stderr.parts())
    if error:
        name, value, traceback = (
            shorten(clean(text), max_output) for text in (error.name, error.value, error.traceback)
        )
        errors.add_lines(clean(error.traceback))
        error = ErrorInfo(name=name, value=value, traceback=traceback)
    output = transcript.output()
    text, is_kept = output.render(), state != "rolled_back"
    pictures = _with_image_files(transcript.images, files, answer.reply.chart_files)
    return ExecutionResult(
        output=text,
        errors=errors.render(),
        stdout=transcript.stdout.render(),
        stderr=transcript.stderr.render(),
        status=status,
        exit_code=exit_code,
        state=state,
        error=error,
        images=pictures,
        displays=transcript.displays,
        files=files,
        variables=answer.reply.changed if is_kept else [],
        findings=_findings(answer.reply) if is_kept else [],
        background_output=background.render(),
        truncated=any(each.truncated for each in (transcript, transcript.stdout, output, errors, background)),
        **as_fields(
            [*notices, *of_kind("cell", answer.reply.notices), *transcript.notices, *of_kind("advice", advice)]
        ),
        execution_time=answer.seconds,
        usage=usage,
        execution_count=execution_count,
        session_id=session_id,
        condensed=_condense(answer.reply, text, transcript.displays, has_images=bool(pictures), is_kept=is_kept),
    )


def _status_of(answer: Answer[CellReply], timeout: float) -> tuple[Status, int, ErrorInfo | None]:
    reply = answer.reply
    if answer.stop_reason:
        status, exit_code, name = _STOPS[answer.stop_reason]
        if answer.stop_reason == "timeout":
            why = f"after its limit of {timeout:g} s"
        elif answer.violation and answer.stop_reason == answer.violation.reason:
            why = f"for going past the session's {answer.violation.limit}"
        else:
            why = "on request"
        return status, exit_code, _engine_error(name, f"the cell was stopped {why}", reply.error)
    if reply.died is not None:
        return "crashed", reply.died or 1, _engine_error("Crash", f"the kernel {answer.death}", None)
    if reply.refusal and not reply.error:
        return "error", 1, _engine_error("Refused", reply.refusal, None)
    if reply.exit_code or reply.error:
        return "error", reply.exit_code or 1, reply.error
    return "ok", 0, None


def _engine_error(name: str, value: str, raised: ErrorInfo | None) -> ErrorInfo:
    """Returns the engine's reason, after the frames that show where the cell had got to."""
    lines = raised.traceback.split("\n") if raised else []
    if raised and raised.name in _INTERRUPTIONS:
        lines.pop()
    return ErrorInfo(name=name, value=value, traceback="\n".join([*lines, f"{name}: {value}"]))


def _findings(reply: CellReply) -> list[Finding]:
    """Keeps each to one line, so that none can pass for another part of the result."""
    return [
        Finding(kind=each.kind, text=" ".join(clean(each.text).splitlines()), count=each.count)
        for each in reply.findings
    ]


def _with_image_files(shown: list[Image], files: list[FileChange], chart_files: list[str]) -> list[Image]:
    """Adds the pictures that the cell wrote to files, unless they were shown anyway."""
    charts = set(chart_files)
    pictures = (file for file in files if file.mime_type in images.RASTER_TYPES and file.path not in charts)
    written = filter(None, (images.from_base64(file.data) for file in pictures))
    unique = {image.data: image for image in written}
    for image in shown:
        unique.pop(image.data, None)
    return [*shown, *unique.values()]


def _condense(
    reply: CellReply, output: str, displays: Sequence[Display], *, has_images: bool, is_kept: bool
) -> Condensed:
    """Works out what a model need not read of a cell's output and variables.

    `is_kept` is False if the cell's changes to variables were taken back.
    """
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
    was = "" if note.rows_before is None else f" (was {note.rows_before:,})"
    # A table that is small enough to print whole was most likely made to be printed.
    if not (by_type or was) and (is_shown or (output.count("\n") > rows and not note.unlisted)):
        return ""
    columns = "".join(f"; {dtype}: {', '.join(labels)}" for dtype, labels in by_type.items())
    more = f"; {note.unlisted:,} more" if note.unlisted else ""
    return f"{note.name}: {rows:,} rows{was} x {width:,} columns{columns}{more}"
