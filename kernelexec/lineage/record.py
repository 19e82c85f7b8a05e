"""A session's steps, in a file beside its record of cells. So they go wherever its state goes."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kernelexec.lineage.graph import Graph
from kernelexec.lineage.staleness import Staleness
from kernelexec.lineage.steps import Resource, Stamp, Step
from kernelexec.models import Finding
from kernelexec.state.chunks import Content


class Record:
    """Each line is an event: a step, an undo, a loss, a rerun, or a copy of a file that a cell has overwritten."""

    def __init__(self, path: Path, earlier_steps: Callable[[], list[Step]]) -> None:
        """`earlier_steps` gives those of a session that was saved before there was such a file."""
        self._path = path
        self._earlier_steps = earlier_steps
        self._unwritten = b""
        self._version: object = None
        self._reset()

    def _reset(self) -> None:
        self.graph, self.staleness = Graph(), Staleness()
        self.originals: dict[tuple[Resource, Stamp], Content] = {}
        self._before_reruns: list[tuple[int, list[Step]]] = []

    @property
    def is_loaded(self) -> bool:
        """A restore replaces the file."""
        return self._version == self._version_on_disk()

    def load(self) -> None:
        """Blocks."""
        self._reset()
        self._unwritten, steps = b"", list[Step]()
        if self._path.exists():
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill has cut it short.
                    steps = self._after(json.loads(line), steps)
            self._version = self._version_on_disk()
        else:
            steps = self._earlier_steps()
            self._write(*({"step": _dump(each)} for each in steps), {})
        self._rebuild(steps)

    def add(self, step: Step) -> list[Finding]:
        """Returns what the step's cell should be told."""
        self._write({"step": _dump(step)})
        self.graph.add(step)
        return self.staleness.add(step)

    def keep_original(self, file: Resource, stamp: Stamp, content: Content) -> None:
        self._happen({"original": file, "stamp": stamp, "content": content})

    def undone(self, cell: int) -> None:
        """This cell has been taken back, with all that came after it."""
        self._happen({"undone": cell})

    def went_back(self, language: str, cell: int | None) -> None:
        """A language has the variables that it had after a cell, or with None has none. The files have stayed."""
        event = {"back_to": cell, "language": language}
        reruns = [number for number, _ in self._before_reruns]
        if len(_without_later(self.graph.steps, language, cell)) < len(self.graph.steps) or reruns[-1:] > [cell or 0]:
            self._happen(event)

    def rerun(self, cell: int, steps: list[Step]) -> None:
        """A rerun, which has used up a cell's number, has replaced the history."""
        self._happen({"rerun": cell, "steps": list(map(_dump, steps))})

    def _happen(self, event: dict[str, Any]) -> None:
        self._write(event)
        steps = self._after(event, self.graph.steps)
        if steps is not self.graph.steps:
            self._rebuild(steps)

    def _after(self, event: dict[str, Any], steps: list[Step]) -> list[Step]:
        if "step" in event:
            steps.append(Step.model_validate(event["step"]))
        elif "original" in event:
            self.originals[event["original"], tuple(event["stamp"])] = tuple(map(tuple, event["content"]))
        elif "rerun" in event:
            self._before_reruns.append((event["rerun"], steps))
            return list(map(Step.model_validate, event["steps"]))
        elif "undone" in event:
            steps = self._before_rerun(steps, event["undone"])
            return [each for each in steps if each.cell < event["undone"] or each.kind == "file"]
        elif "back_to" in event:
            language, cell = event["language"], event["back_to"]
            if cell is not None and language == "python":
                steps = self._before_rerun(steps, cell + 1)
            return _without_later(steps, language, cell)
        return steps

    def _before_rerun(self, steps: list[Step], cell: int) -> list[Step]:
        """Returns the steps as they were before any rerun that had this number or a later one."""
        while self._before_reruns and self._before_reruns[-1][0] >= cell:
            steps = self._before_reruns.pop()[1]
        return steps

    def _rebuild(self, steps: Iterable[Step]) -> None:
        graph, staleness = Graph(), Staleness()
        for step in steps:
            graph.add(step)
            staleness.add(step)
        self.graph, self.staleness = graph, staleness

    def _write(self, *events: dict[str, Any]) -> None:
        """On a full disk the lines wait for the next ones."""
        self._unwritten += b"".join(b"\n" + json.dumps(each, separators=(",", ":")).encode() for each in events)
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
            self._unwritten = self._unwritten[file.write(self._unwritten) :]
        self._version = self._version_on_disk()

    def _version_on_disk(self) -> object:
        with contextlib.suppress(OSError):
            status = os.stat(self._path)
            return status.st_ino, status.st_size, status.st_ctime_ns
        return ()


def _dump(step: Step) -> dict[str, Any]:
    return step.model_dump(exclude_defaults=True)


def _without_later(steps: list[Step], language: str, cell: int | None) -> list[Step]:
    last = -1 if cell is None else cell
    return [each for each in steps if each.kind == "file" or each.family != language or each.cell <= last]
