"""Shows a run as it happens or as one JSON document at its end."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TextIO

from kernelexec.cli.charts import is_picture
from kernelexec.cli.sources import SourceCell
from kernelexec.kernel.transcript import readable_text
from kernelexec.models import DisplayEvent, Event, ExecutionResult, TextEvent
from kernelexec.models.outcome import notices_without_added_files
from kernelexec_kernel.text import BoundedText


@dataclass
class FinishedCell:
    number: int
    source: SourceCell
    result: ExecutionResult
    charts: list[Path] = field(default_factory=list)

    @property
    def stops_the_run(self) -> bool:
        return bool(self.result.exit_code) and not (self.source.may_raise and self.result.status == "error")


class RunReport(Protocol):
    def show_event(self, event: Event) -> None: ...
    def show_cell(self, cell: FinishedCell, total: int) -> None: ...
    def show_exit_output(self, event: TextEvent) -> None: ...
    def finish(self, status: str, exit_code: int, message: str | None = None) -> None: ...


class LiveReport:
    """Prints a run as it happens.

    What the code shows goes to stdout; its stderr and the command's remarks go to stderr.
    """

    def __init__(self) -> None:
        self._unfinished_lines: set[TextIO] = set()
        self._printed = BoundedText(sys.maxsize)

    def show_event(self, event: Event) -> None:
        if isinstance(event, TextEvent) and event.type == "stdout":
            self._printed.add(event.text)
            self._write(sys.stdout, event.text)
        elif isinstance(event, TextEvent):
            self._write(sys.stderr, event.text)
        elif isinstance(event, DisplayEvent) and not is_picture(event.display):
            self._write_lines(sys.stdout, readable_text(event.display.data))

    def show_cell(self, cell: FinishedCell, total: int) -> None:
        result, printed, self._printed = cell.result, self._printed.render(), BoundedText(sys.maxsize)
        if result.stdout.startswith(printed):  # A cell's events are limited, and a long one's may have stopped.
            self._write(sys.stdout, result.stdout[len(printed) :])
        self._write(sys.stdout, result.background_output)
        remarks = [f"Chart: {path}" for path in cell.charts]
        if result.error:
            remarks.append(result.error.traceback)
        remarks += [f"kernelexec: {finding.text}" for finding in result.findings]
        # A person knows what they have added, and this command's own charts would be listed too.
        remarks += [f"kernelexec: {notice}" for notice in notices_without_added_files(result)]
        if result.status == "timeout":
            remarks.append("kernelexec: Use --timeout to give cells more time.")
        if result.status == "out_of_memory":
            remarks.append("kernelexec: Use --max-memory to give cells more memory.")
        if cell.stops_the_run and total > 1:
            title = f" ({cell.source.title})" if cell.source.title else ""
            line = f", which starts at line {cell.source.line}" if cell.source.line else ""
            remarks.append(f"kernelexec: Stopped at cell {cell.number} of {total}{title}{line}.")
        for remark in remarks:
            self._write_lines(sys.stderr, remark)

    def show_exit_output(self, event: TextEvent) -> None:
        self.show_event(event)

    def finish(self, status: str, exit_code: int, message: str | None = None) -> None:
        """Does nothing, since everything has been shown and `main` prints the message."""

    def _write_lines(self, stream: TextIO, text: str) -> None:
        if text:
            start = "\n" if stream in self._unfinished_lines else ""
            self._write(stream, start + text.removesuffix("\n") + "\n")

    def _write(self, stream: TextIO, text: str) -> None:
        if not text:
            return
        print(text, end="", file=stream, flush=True)
        if text.endswith("\n"):
            self._unfinished_lines.discard(stream)
        else:
            self._unfinished_lines.add(stream)


class JsonReport:
    def __init__(self) -> None:
        self._cells: list[dict[str, Any]] = []
        self._at_exit = {"stdout": "", "stderr": ""}

    def show_event(self, event: Event) -> None:
        """Does nothing, since the cell's result holds the same output."""

    def show_cell(self, cell: FinishedCell, total: int) -> None:
        place = {"number": cell.number, "title": cell.source.title, "line": cell.source.line}
        paths = [str(path.absolute()) for path in cell.charts]
        # Through pydantic's JSON, which writes null where `json` would write the invalid NaN.
        self._cells.append(place | json.loads(cell.result.model_dump_json()) | {"charts": paths})

    def show_exit_output(self, event: TextEvent) -> None:
        self._at_exit[event.type] += event.text

    def finish(self, status: str, exit_code: int, message: str | None = None) -> None:
        texts = [
            *(cell[key] for cell in self._cells for key in ("output", "background_output")),
            self._at_exit["stdout"],
        ]
        document = {
            "status": status,
            "exit_code": exit_code,
            "message": message,
            "output": "".join(text.removesuffix("\n") + "\n" for text in texts if text),
            "after_cells": self._at_exit,
            "charts": [path for cell in self._cells for path in cell["charts"]],
            "cells": self._cells,
        }
        print(json.dumps(document), flush=True)
