"""Runs the affected cells again. To the history that is one cell, so it is rolled back and undone as one."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelexec.backends.cell import Cell, tidy_source
from kernelexec.backends.report import Report
from kernelexec.background import offload
from kernelexec.errors import RerunError, UnsupportedError, WorkspaceError
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Reply
from kernelexec.lineage import plain
from kernelexec.lineage.graph import Graph, on_latest_inputs
from kernelexec.lineage.observing import found_by
from kernelexec.lineage.plan import Plan, Planner
from kernelexec.lineage.record import Record
from kernelexec.lineage.steps import (
    FILE,
    FOLDER,
    VARIABLE,
    Resource,
    Stamp,
    Step,
    is_in_workspace,
    is_temporary,
    name_of,
)
from kernelexec.models import ExecutionResult
from kernelexec.models.notices import Notice
from kernelexec.session.cells import Ran
from kernelexec.session.files import FILES_STAYED
from kernelexec.session.scripts import index_of
from kernelexec.session.session import LocalSession
from kernelexec.session.tracking import arrivals
from kernelexec.state.chunks import Content
from kernelexec.state.states import Part
from kernelexec.workspace import names

RunCell = Callable[[Cell], Awaitable[Ran]]

_MOST_ATTEMPTS = 10
_MOST_NAMED = 20


class _Copy(NamedTuple):
    content: Content
    stamp: Stamp
    mode: int = 0


class _Restart(Exception):
    """A cell has needed something that the plan had passed over."""


def require_repeatable(steps: Iterable[Step], verb: str, repeat_effects: bool) -> None:
    """Raises if some steps cannot run again, or may not."""
    for step in steps:
        if step.effects and not repeat_effects:
            raise RerunError(
                f"Nothing was changed. To {verb}, cell {step.cell} has to run again, and it {step.effects[0]}. "
                "Pass repeat_effects=True if that may happen again."
            )
        if step.env:
            raise RerunError(
                f"Nothing was changed. To {verb}, cell {step.cell} has to run again, and the values of its env "
                f"({', '.join(step.env)}) were not kept. Give them in the session's env, and edit the cell."
            )


async def rerun(
    session: LocalSession, edits: Mapping[int, str], repeat_effects: bool, run: RunCell
) -> list[ExecutionResult]:
    runtime = session.runtime
    if not runtime.history.depth:
        raise UnsupportedError("rerun() needs snapshots, which are off with undo_depth=0 or kernel=")
    record = await runtime.lineage()
    await runtime.prepare(PYTHON)
    await runtime.files.begin_cell()
    try:
        steps, affected = _with_new_files(session, *on_latest_inputs(record.graph.steps))
        graph = await offload(Graph, steps)
        planner = Planner(graph, affected, {index_of(graph, cell): tidy_source(code) for cell, code in edits.items()})
        with runtime.archive.stored.chunks.in_use():
            return await _Rerun(session, record, planner, repeat_effects, run).carry_out()
    except BaseException:
        runtime.files.end_cell()
        raise


def _with_new_files(session: LocalSession, steps: list[Step], affected: set[int]) -> tuple[list[Step], set[int]]:
    """Adds the cells that look for files by a pattern which a new upload matches."""
    made = {each for step in steps if step.kind == "cell" for each in step.writes}
    uploads = [path for path in session.files.scan.files if FILE + names.escape(path) not in made]
    for index, step in enumerate(steps):
        if {FILE + path for path in found_by(step.patterns, step.listed, uploads)}.difference(step.reads):
            affected.add(index)
    return steps, affected


class _Rerun:
    def __init__(
        self, session: LocalSession, record: Record, planner: Planner, repeat_effects: bool, run: RunCell
    ) -> None:
        self._session, self._runtime, self._record = session, session.runtime, record
        self._planner, self._repeat_effects, self._run = planner, repeat_effects, run
        self._folder, self._copies = session.files.folder, session.runtime.tracker.copies
        self._files: dict[Resource, _Copy] = {}
        """This has the files as they were before the rerun, of those that a cell has written."""
        self._parts: dict[str, Part | None] = {}
        """This has the saved variables of the other languages that are reset."""
        self._ran: list[Ran] = []
        self._history = Graph()
        self._created: set[Resource] = set()
        self._has_had_effects = False

    async def carry_out(self) -> list[ExecutionResult]:
        runtime, untold = self._runtime, Report()
        plan = await offload(self._planner.plan)
        if not plan.run:
            runtime.files.end_cell()
            return []
        self._check(plan)
        if not await runtime.snapshot_now() and not runtime.history.is_current:
            raise RerunError("Nothing was changed, since no snapshot could be taken to go back to after a failure.")
        await offload(self._copy_files)
        self._session.cells.report_added_files()
        untold.inherit(runtime.report)
        runtime.report.clear()
        try:
            for _ in range(_MOST_ATTEMPTS):
                with contextlib.suppress(_Restart):
                    await self._attempt(plan)
                    return await self._commit(untold)
                plan = await offload(self._planner.plan)
            raise RerunError("Nothing was changed. The cells used other variables each time that they ran.")
        finally:
            untold.inherit(runtime.report)
            runtime.report.clear()
            runtime.report.inherit(untold)

    def _check(self, plan: Plan) -> None:
        steps = [self._planner.steps[index] for index in sorted(plan.run)]
        require_repeatable(steps, "bring the session up to date", self._repeat_effects)
        for step in steps:
            if step.kind == "value" and not self._copies.has(step.content):
                raise RerunError(
                    f"Nothing was changed. The value that was set for `{step.code}` was too large to keep."
                )
        for language in plan.resets - {PYTHON}:
            if not self._runtime.language(language).can_save:
                raise RerunError(f"Nothing was changed. {language} cells would have to run, and cannot be taken back.")

    async def _attempt(self, plan: Plan) -> None:
        runtime = self._runtime
        self._check(plan)
        await self._save_languages(plan)
        self._ran, self._history = [], Graph()
        runtime.history.cell_submitted()
        runtime.history.is_in_rerun = runtime.tracker.is_paused = True
        try:
            await self._begin(plan)
            for index in range(len(self._planner.steps)):
                if index in plan.run:
                    plan = await self._run_step(index, plan)
                else:
                    await self._pass_step(self._planner.steps[index], plan.needed)
                await self._put_back(plan.put_back.get(index, []))
            await self._ask(requests.PutBack([], is_last=True))
        except BaseException:
            await self._take_back()
            raise
        finally:
            runtime.history.is_in_rerun = runtime.tracker.is_paused = False

    async def _save_languages(self, plan: Plan) -> None:
        for language in sorted(plan.resets - {PYTHON} - self._parts.keys()):
            await self._session.saver.save({language} & self._runtime.savable_languages)
            self._parts[language] = self._runtime.archive.parts.get(language)

    async def _begin(self, plan: Plan) -> None:
        for language in sorted(plan.resets):
            worker = await self._runtime.prepare(language)
            await worker.replace(None)
            await worker.start()
        variables = [name_of(each) for each in self._planner.original.current if each.startswith(VARIABLE)]
        await self._ask(requests.SetAside(variables))
        await offload(self._remove_files, [self._planner.original.steps[index] for index in plan.run])

    async def _run_step(self, index: int, plan: Plan) -> Plan:
        """Runs a step, and returns the plan for the rest."""
        planner, step = self._planner, self._planner.steps[index]
        if self._session.is_stopping:
            raise RerunError("Nothing was changed. The rerun was interrupted.")
        if step.kind == "value":
            await self._set_value(step)
            self._history.add(step)
            return plan
        ran = await self._run(self._cell_for(step))
        result, new = ran.result, await self._session.cells.observe(ran, self._history)
        self._created |= {FILE + each.path for each in result.files if each.change == "created"}
        has_failed = result.status != "ok" and (step.ending == "ok" or result.status != "error")
        if ran.facts.answers and not self._repeat_effects:
            tool = next(iter(ran.facts.answers))
            raise RerunError(
                f"Nothing was changed. Cell {step.cell} would call {tool}(). Pass repeat_effects=True if it may."
            )
        if result.state != "kept" or new is None:
            raise _failure(step, result)
        self._has_had_effects |= bool(new.effects)
        if step.ending == "stopped":
            new = new.model_copy(update={"code": step.code, "ending": step.ending, "ended_at": step.ended_at})
        known = step.model_copy(update={"reads": sorted({*step.reads, *new.reads})}) if has_failed else new
        if planner.revise(index, known):
            earlier, plan = plan, await offload(planner.plan)
            self._check(plan)
            if not plan.follows(earlier, index):
                if self._has_had_effects:
                    raise RerunError(
                        f"Nothing was changed in the session. Cell {step.cell} needed more than it did before, and to "
                        "start over would repeat what has just been done outside it."
                    )
                raise _Restart
        if has_failed:
            raise _failure(step, result)
        stamps = {
            each: self._runtime.tracker.stamp(each, ran.facts.before) for each in new.reads if each.startswith(FILE)
        }
        for arrival in list(arrivals(self._history, step.cell - 1, stamps)):
            self._history.add(arrival)
        await self._runtime.tracker.keep_originals(new, self._history)
        self._history.add(new)
        self._ran.append(ran)
        return plan

    def _cell_for(self, step: Step) -> Cell:
        code = step.code
        if step.ending == "stopped":  # It would only be stopped again, somewhere else.
            code = plain.finished_part(plain.without_magic_syntax(code), step.ended_at)[0]
        timeout = max(step.timeout or 0, self._runtime.settings.timeout())
        cell = Cell.check(code, self._runtime.language(step.language), timeout=timeout)
        return replace(cell, number=step.cell, may_call_tools=self._repeat_effects)

    async def _set_value(self, step: Step) -> None:
        def write() -> None:
            with payload.create() as file:
                self._copies.write(step.content or (), file)

        async with transfer.payload((await self._runtime.prepare(step.family)).kernel) as payload:
            await offload(write)
            await self._ask(requests.SetVariable(step.code, payload.path_inside), step.family)

    async def _pass_step(self, step: Step, needed: set[Resource]) -> None:
        """Goes past a step that does not run. An upload that a cell has overwritten comes back there."""
        self._history.add(step)
        if step.kind != "file" or (file := step.binds[0]) not in needed or not is_in_workspace(file):
            return
        stamp, copy = step.stamps[file], self._files.get(file)
        if await offload(self._runtime.tracker.stamp, file) == stamp:
            return
        content = copy.content if copy and copy.stamp == stamp else self._record.originals.get((file, stamp))
        if content is None or not self._copies.has(content):
            raise RerunError(
                f"Nothing was changed. The cells need {names.quote(name_of(file))} as it was uploaded, and it has "
                "been changed or removed since. Upload it again."
            )
        await offload(self._copies.put, content, self._folder, name_of(file), stamp[1])

    async def _put_back(self, resources: list[Resource]) -> None:
        if variables := [name_of(each) for each in resources if each.startswith(VARIABLE)]:
            await self._ask(requests.PutBack(variables))
        if files := list(filter(is_in_workspace, resources)):
            await offload(self._restore_files, files)

    async def _ask(self, request: requests.Request[Reply], language: str = PYTHON) -> None:
        runtime = self._runtime
        answer = await runtime.ask(language, lambda worker: worker.request(request), is_cell=True)
        if problem := answer.fault:
            raise RerunError(f"Nothing was changed. The kernel could not go on with the rerun: {problem}")
        await runtime.apply(runtime.history.assigned(language))

    def _copy_files(self) -> None:
        steps = (step for step in self._planner.original.steps if step.kind == "cell")
        for file in {each for step in steps for each in step.writes if is_in_workspace(each)}:
            try:
                with self._folder.open_read(name_of(file)) as opened:
                    status = os.fstat(opened.fileno())
                    self._files[file] = _Copy(
                        self._copies.read(opened), (status.st_size, status.st_mtime_ns), status.st_mode
                    )
            except WorkspaceError:  # It has gone, or is a link.
                continue
            except OSError as error:
                raise RerunError(
                    f"Nothing was changed. {name_of(file)!r} cannot be copied: {error.strerror}"
                ) from error

    def _remove_files(self, steps: list[Step]) -> None:
        """Removes what some steps have made, so that they do not find it there."""
        graph = self._planner.original
        folders = sorted((name_of(it) for step in steps for it in step.binds if it.startswith(FOLDER)), reverse=True)
        inside = tuple(f"{FILE}{folder}/" for folder in folders)
        written = {each for step in steps for each in step.writes}
        for file in self._files:
            if file in written or (file.startswith(inside) and not graph.is_from_outside(graph.current[file])):
                self._folder.remove(name_of(file))
        for folder in folders:
            with contextlib.suppress(WorkspaceError):  # It holds an upload.
                self._folder.delete(folder, recursive=False)
        for file in filter(is_temporary, written):
            self._session.file_calls.remove_temporary(name_of(file))

    def _restore_files(self, files: Iterable[Resource]) -> None:
        for file in files:
            copy = self._files.get(file)
            if self._runtime.tracker.stamp(file) == (copy and copy.stamp):
                continue
            if copy:
                self._copies.put(copy.content, self._folder, name_of(file), copy.stamp[1], copy.mode)
            else:
                self._folder.remove(name_of(file))

    async def _take_back(self) -> None:
        runtime, report = self._runtime, self._runtime.report
        if not runtime.history.is_cell_rolled_back and runtime.kernel:
            await runtime.roll_back(PYTHON, "A rerun failed.", is_cell=True)
        for language in self._parts.keys() & runtime.history.languages:
            await runtime.end_worker(language)
        await offload(self._restore_files, {*self._files, *self._created})
        await runtime.files.look()
        if runtime.history.is_cell_rolled_back:
            kept = [each for each in report.notices if each.kind in ("files", "left_out") and each.text != FILES_STAYED]
            report.clear()
            report.add(*kept)

    async def _commit(self, untold: Report) -> list[ExecutionResult]:
        runtime, history = self._runtime, self._runtime.history
        history.cell_ran()
        await runtime.apply(history.cell_kept(PYTHON, PYTHON, runtime.seeds.sent[PYTHON], is_freezing=False))
        runtime.undo_takes_back(self._parts)
        for language in self._parts:
            await runtime.apply(history.assigned(language))
        await runtime.files.look()
        await offload(self._record.rerun, history.execution_count, self._history.steps)
        for each in self._ran:
            code, language = each.cell.code, each.cell.language.name
            await runtime.journal.add_cell(code, language, each.transcript, each.result, rerun=history.execution_count)
        runtime.archive.unsaved.reached(history.execution_count)
        self._session.cells.settle_later(after_cell=True)
        untold.add(Notice("rerun", self._account()))
        return [each.result for each in self._ran]

    def _account(self) -> str:
        cells = [each.result.execution_count for each in self._ran]
        listed = ", ".join(map(str, cells[:_MOST_NAMED])) + (" and more" if len(cells) > _MOST_NAMED else "")
        edits = (f" Cell {step.cell} now reads: {step.code!r:.300}." for step in self._planner.edited[:3])
        return f"These cells were run again, and their variables and files are up to date: {listed}.{''.join(edits)}"


def _failure(step: Step, result: ExecutionResult) -> RerunError:
    return RerunError(f"Nothing was changed, since cell {step.cell} failed:\n{result.errors[-4000:]}")
