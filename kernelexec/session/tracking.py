"""Keeps a session's lineage up to date with its cells, and with the values and files that come from outside."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kernelexec.backends.cell import Cell
from kernelexec.background import offload
from kernelexec.errors import WorkspaceError
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Answer, CellReply
from kernelexec.kernel.traces import Trace
from kernelexec.lineage import observing
from kernelexec.lineage.graph import Graph
from kernelexec.lineage.record import Record
from kernelexec.lineage.steps import (
    AFTER_ALL,
    FILE,
    LANGUAGE,
    TABLE,
    VARIABLE,
    Resource,
    Stamp,
    Step,
    is_in_workspace,
    is_temporary,
    name_of,
)
from kernelexec.models import ExecutionResult, Finding
from kernelexec.session.copies import Copies
from kernelexec.session.files import SessionFiles
from kernelexec.session.journal import Journal
from kernelexec.session.settings import SessionSettings
from kernelexec.state.chunks import Content
from kernelexec.state.stored import StoredSession
from kernelexec.workspace import Folder, names
from kernelexec.workspace.scan import Scan

_MOST_ANSWER_BYTES = 64 * 2**20
_MOST_WATCHED_MOUNTS = 20


@dataclass
class CellFacts:
    """What the host sees of a cell while it runs."""

    timeout: float
    before: Scan = field(default_factory=Scan)
    answers: dict[str, dict[int, bytes | None]] = field(default_factory=dict)
    """By tool and the number of the call, this has each result, or None if the tool raised or there is no room."""
    room: int = _MOST_ANSWER_BYTES


class Tracker:
    def __init__(self, files: SessionFiles, settings: SessionSettings, stored: StoredSession, journal: Journal) -> None:
        self.copies = Copies(stored)
        self.is_paused = False
        """A rerun records its steps itself, once all have succeeded."""
        self._files = files
        self._settings = settings
        self._record = Record(files.layout.lineage, lambda: _untraced_steps(journal))

    async def record(self) -> Record:
        if not self._record.is_loaded:
            await offload(self._record.load) if self._files.layout.journal.exists() else self._record.load()
        return self._record

    async def up_to_date(self, cell: int) -> Record:
        """Returns the record, once it has the files that have changed since a cell last looked."""
        record = await self.record()
        files = [each for each in record.graph.current if each.startswith(FILE)]
        self._note_arrivals(record, cell, await offload(lambda: {each: self.stamp(each) for each in files}))
        return record

    async def worker_started(self, language: str, saved_at: int | None) -> None:
        if not self.is_paused:
            (await self.record()).went_back(language, saved_at)

    async def add_value(self, cell: int, language: str, name: str, content: Content | None) -> None:
        if not self.is_paused:
            resource = VARIABLE + name if language == PYTHON else TABLE + name.lower()
            changes = [] if language == PYTHON else [LANGUAGE + language]
            fields = {"language": language, "family": language, "code": name, "binds": [resource], "changes": changes}
            (await self.record()).add(
                Step.model_validate({"kind": "value", "cell": cell, "content": content, **fields})
            )

    async def add_cell(self, step: Step, facts: CellFacts) -> list[Finding]:
        record = await self.record()
        used = [each for each in (*step.reads, *step.changes) if each.startswith(FILE)]
        watched = record.staleness.input_files.difference(used) if step.derivations else set()
        outside = sorted(each for each in watched if not is_in_workspace(each))[_MOST_WATCHED_MOUNTS:]
        stamps = {each: self.stamp(each, facts.before) for each in (*used, *watched.difference(outside))}
        self._note_arrivals(
            record,
            step.cell - 1,
            {it: stamp for it, stamp in stamps.items() if it not in step.stamps or is_in_workspace(it)},
        )
        await self.keep_originals(step, record.graph)
        return record.add(step)

    async def keep_originals(self, step: Step, graph: Graph) -> None:
        """Keeps each file from outside that a cell has overwritten, from the copy that there is for a rollback."""
        for file in filter(is_in_workspace, step.writes):
            version = graph.find(file)
            if version and graph.is_from_outside(version):
                stamp = graph.steps[version.index].stamps[file]
                if (content := self._files.recorded_content(name_of(file), stamp)) is not None:
                    with contextlib.suppress(OSError):
                        await offload(self.copies.keep, [content])
                        self._record.keep_original(file, stamp, content)

    async def observe(
        self, cell: Cell, answer: Answer[CellReply], result: ExecutionResult, facts: CellFacts, graph: Graph
    ) -> Step:
        family, after = cell.language.family, self._files.scan
        trace = answer.reply.trace if family == PYTHON else observing.trace_of(family, cell.code)
        is_untraced, trace = trace is None, trace or Trace()
        workspace = observing.Workspace(facts.before, after, result.files, self._usual_path)
        fields = observing.observe(family, cell.code, trace, workspace, graph, bool(result.images))
        written = [each for each in (*fields["binds"], *fields["changes"]) if each.startswith(FILE)]
        answers = {}
        for tool, calls in facts.answers.items():
            values = [value for _, value in sorted(calls.items()) if value is not None]
            answers[tool] = await offload(self.copies.keep_bytes, values) if len(values) == len(calls) else None
        effects = [f"called {tool}()" for tool in answers]
        if self._settings.provisioner.has_network and (trace.has_connected or trace.names_a_host):
            effects.append("may have used the network")
        effects += [f"wrote {names.quote(name_of(it))}" for it in written if self._is_the_hosts(name_of(it))][:3]
        has_failed = result.status != "ok" or trace.ended_at is not None
        is_partial = family != "bash" and (is_untraced or family != PYTHON or trace.ended_at is not None)
        return Step(
            cell=result.execution_count,
            language=cell.language.name,
            family=family,
            code=cell.code,
            **fields,
            stamps={each: stamp for each in written if (stamp := self.stamp(each, after))},
            is_untraced=is_untraced or workspace.is_incomplete,
            has_varying_settings=trace.has_varying_settings,
            ending="stopped" if answer.stop_reason else "failed" if has_failed else "ok",
            ended_at=trace.ended_at if is_partial else AFTER_ALL if has_failed else None,
            timeout=facts.timeout,
            env=sorted(cell.options.env or ()),
            has_charts=bool(result.images),
            chance=list(trace.chance),
            effects=effects,
            answers=answers,
        )

    def stamp(self, file: Resource, scan: Scan | None = None) -> Stamp | None:
        """Returns a file's stamp in a scan of the workspace, or else as it is now. It may block."""
        path = name_of(file)
        if is_in_workspace(file) and scan and (found := scan.files.get(path) or scan.files.get(names.unescape(path))):
            return found.size, found.mtime_ns
        if is_in_workspace(file) and scan and scan.covers(path):
            return None
        place = (self._files.folder, path) if is_in_workspace(file) else self._on_the_host(path)
        with contextlib.suppress(WorkspaceError, OSError):
            if place:
                with place[0].open_read(place[1]) as opened:
                    status = os.fstat(opened.fileno())
                return status.st_size, status.st_mtime_ns
        return None

    def _on_the_host(self, path: str) -> tuple[Folder, str] | None:
        """Finds a file that cells see outside the session's own folders."""
        source = self._settings.provisioner.source_of(Path(os.path.normpath(path)))
        return source and (Folder(source[0]), str(source[1]))

    def _usual_path(self, path: str) -> str:
        if not path.startswith("/"):
            return path
        for alias in self._files.folder.aliases:
            if f"{path}/".startswith(f"{alias}/"):
                return path[len(alias) + 1 :] or "."
        usual, other = names.TEMPORARY_PATHS
        is_other = path.startswith(f"{other}/") and not self._on_the_host(path)
        return usual + path.removeprefix(other) if is_other else path

    def _is_the_hosts(self, path: str) -> bool:
        return path.startswith("/") and not is_temporary(FILE + path) and self._on_the_host(path) is not None

    def _note_arrivals(self, record: Record, cell: int, stamps: dict[Resource, Stamp | None]) -> None:
        for step in arrivals(record.graph, cell, stamps):
            record.add(step)


def arrivals(graph: Graph, cell: int, stamps: dict[Resource, Stamp | None]) -> Iterable[Step]:
    """Yields a step for each file that is not as the last step left it."""
    for file, stamp in stamps.items():
        version = graph.find(file)
        if stamp and not (version and graph.steps[version.index].stamps.get(file) == stamp):
            yield Step(kind="file", cell=cell, binds=[file], stamps={file: stamp})


def _untraced_steps(journal: Journal) -> list[Step]:
    """Returns the history of a session that an earlier release has saved."""
    return [
        Step(cell=number, language=language, family=language, code=code, ending=ending, is_untraced=True)
        for number, language, code, ending in journal.cells_in_effect()
    ]
