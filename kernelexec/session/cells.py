"""Runs a session's cells, each between two snapshots."""

import asyncio
import contextlib
import functools
import posixpath
from dataclasses import dataclass

from kernelexec import background
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.tool_calls import ToolCalls
from kernelexec.errors import KernelError, UnsupportedError, WorkspaceError
from kernelexec.kernel import messages, outcome, requests, transfer
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Answer, CellReply, StopReply
from kernelexec.kernel.transcript import Transcript
from kernelexec.kernel.worker import Worker
from kernelexec.lineage.graph import Graph
from kernelexec.lineage.steps import Step
from kernelexec.models import ExecutionResult
from kernelexec.models.notices import Notice, of_kind
from kernelexec.platforms.base import Provisioner
from kernelexec.session import stops
from kernelexec.session.advice import advise
from kernelexec.session.file_calls import FileCalls
from kernelexec.session.frames import FrameLender
from kernelexec.session.runtime import Runtime
from kernelexec.session.tracking import CellFacts
from kernelexec.session.uploads import announce
from kernelexec.workspace import Changes, names
from kernelexec_kernel.text import BoundedText

_NO_STOP = StopReply()


@dataclass(frozen=True)
class Ran:
    """A cell that has run, and has yet to be recorded."""

    cell: Cell
    answer: Answer[CellReply]
    transcript: Transcript
    result: ExecutionResult
    facts: CellFacts
    is_kept: bool


class CellRunner:
    """Runs one session's cells."""

    def __init__(self, runtime: Runtime, file_calls: FileCalls) -> None:
        self._file_calls = file_calls
        self._runtime = runtime
        self._options = runtime.options
        self._folders = functools.lru_cache(1)(self._find_folders)
        self._report = runtime.report
        self.frames = FrameLender(runtime)
        self._running: Kernel | None = None
        self._guard: Guard | None = None
        self._settling: asyncio.Task[None] | None = None

    async def run(self, execution: Execution) -> ExecutionResult:
        """Runs a cell, keeps or rolls back its effects, records it, and returns its result."""
        runtime = self._runtime
        await runtime.tracker.record()  # That of an earlier release is made from the cells before this one.
        ran = await self.run_unrecorded(execution)
        result, cell = ran.result, execution.cell
        step = await self.observe(ran, (await runtime.tracker.record()).graph)
        if stale := step and await runtime.tracker.add_cell(step, ran.facts):
            result = result.model_copy(update={"findings": [*stale, *result.findings]})
        if ran.answer.reply.started and not runtime.history.is_cell_rolled_back:
            self._finish_kept_cell(cell)
        if ran.answer.reply.started:
            await runtime.journal.add_cell(cell.code, cell.language.name, ran.transcript, result)
        return result

    async def observe(self, ran: Ran, graph: Graph) -> Step | None:
        """Returns a cell's step in the lineage, if its effects stand."""
        return (
            await self._runtime.tracker.observe(ran.cell, ran.answer, ran.result, ran.facts, graph)
            if ran.is_kept
            else None
        )

    async def run_unrecorded(self, execution: Execution) -> Ran:
        runtime, report, cell = self._runtime, self._report, execution.cell
        if cell.options.atomic and not runtime.history.depth:
            raise UnsupportedError("atomic=True needs snapshots, which are off with undo_depth=0 or kernel=")
        if cell.options.atomic and cell.language.family != PYTHON:
            raise UnsupportedError(f"atomic=True needs snapshots, which only Python has, not {cell.language.name}")
        if cell.tools and runtime.settings.provisioner.python_worker != "python":
            raise UnsupportedError("tools need the built-in Python kernel, and cannot be called from a kernelspec's")
        timeout = cell.options.timeout or runtime.settings.timeout(cell.default_timeout)
        self._guard = None
        transcript = Transcript(self._options.max_output, execution.on_event)
        runtime.history.cell_submitted()
        facts = CellFacts(timeout)
        unread = await self.frames.lend(cell, timeout)
        answer = await runtime.ask(
            cell.language.family,
            lambda worker: self._execute(worker, execution, facts, transcript),
            new_seeds=execution.seeds,
            is_cell=True,
        )
        stop = await stops.explain(runtime, cell, answer) if answer.stop_reason else _NO_STOP
        execution.exit_text = answer.reply.exit_text
        ends_here = cell.is_last and not runtime.archive.stored.is_durable
        if ends_here and not _cause_for_rollback(cell, answer) and answer.reply.died is None:
            report.add(*await runtime.finish(on_output=transcript.receive))
        usage = await self._guard.take_usage() if self._guard else None
        report.add(*of_kind("network", await runtime.take_network_notices()))
        if missing := ", ".join(runtime.settings.missing_secrets):
            report.add(
                Notice(
                    "secrets",
                    f"The session's secrets ({missing}) are not saved, and the application has yet to give them again.",
                )
            )
        changes = await self._conclude(cell, answer) if answer.reply.started else Changes()
        if answer.reply.started:
            self.report_added_files()
            await self._report_strays(changes)
        error = answer.reply.error.value if answer.reply.error else ""
        result = outcome.build_result(
            answer,
            transcript,
            timeout=timeout,
            max_output=self._options.max_output,
            background=runtime.kernel.take_background() if runtime.kernel else BoundedText(1),
            files=changes.files,
            notices=report.notices + of_kind("files", changes.notices),
            state=report.state,
            execution_count=cell.number or runtime.history.execution_count,
            session_id=runtime.link.session_id,
            frames=stop.frames,
            advice=[*stop.advice, *unread, *advise(cell, error, *self._folders(runtime.settings.provisioner))],
            usage=usage,
        )
        report.close(execution, runtime.history.execution_count)
        is_kept = answer.reply.started and answer.reply.died is None and not runtime.history.is_cell_rolled_back
        return Ran(cell, answer, transcript, result, facts, is_kept)

    def report_added_files(self) -> None:
        """Notes the files that the host has written, in the notebook and for the next cell to announce."""
        if added := self._runtime.files.take_added():
            self._runtime.journal.add_inputs(files=list(added))
            for path, arrival in added.items():
                if arrival:
                    self._report.uploads.setdefault(path, arrival)

    def interrupt(self) -> None:
        if self._running:
            self._running.stop("interrupted")

    def settle_later(self, *, after_cell: bool = False) -> None:
        """Takes the next snapshot while the caller is already reading its result."""
        history = self._runtime.history
        if history.depth and PYTHON in history.languages:
            self._settling = background.start(self._settle(after_cell))

    async def settled(self) -> None:
        """Waits for the snapshot that `settle_later` has begun."""
        settling, self._settling = self._settling, None
        if settling:
            await settling

    def _find_folders(self, provisioner: Provisioner) -> tuple[list[str], list[str]]:
        """Returns the usual folders that cells cannot use, and the paths in them that they can."""
        layout = self._runtime.files.layout
        return provisioner.missing_folders(layout.directory), [str(layout.workspace), *provisioner.usable_paths()]

    async def _report_strays(self, changes: Changes) -> None:
        strays = self._runtime.files.strays
        if strays and not strays.is_untouched:
            delivered = {posixpath.basename(file.path) for file in changes.files}
            found = await background.offload(strays.find_new)
            if paths := [path for path in found if posixpath.basename(path) not in delivered]:
                self._report.add(
                    Notice(
                        "stray_files",
                        f"The user cannot get files from the temporary folder: {names.quote_all(paths)}. "
                        "Move what is meant for them to the working directory.",
                    )
                )

    async def _settle(self, after_cell: bool) -> None:
        runtime = self._runtime
        answer = await runtime.take_snapshot()
        if after_cell:
            await runtime.apply(runtime.history.files_recorded(await runtime.files.record()))
        if answer:
            await runtime.notice_death(PYTHON, answer)

    async def _execute(
        self, worker: Worker, execution: Execution, facts: CellFacts, transcript: Transcript
    ) -> Answer[CellReply]:
        """Sends a cell to a ready worker, and collects its output until the worker's reply."""
        runtime, cell, timeout = self._runtime, execution.cell, facts.timeout
        if cell.number:
            await runtime.files.look()
        elif death := await self._begin(worker, cell, timeout):
            return death
        facts.before = runtime.files.scan
        if execution.is_cancelled:
            return Answer(CellReply(), 0.0, "interrupted")
        request = requests.Execute(
            cell.code,
            cell.number or runtime.history.execution_count + 1,
            cell.language.name,
            cell.options.env or {},
            snapshot=runtime.history.python_cell_sent() if cell.language.family == PYTHON and not cell.number else None,
            tools=[tool.describe() for tool in cell.tools.values()],
            table_rows=cell.options.table_rows,
            is_last=cell.is_last,
            is_last_if_it_exits=cell.is_last_if_it_exits,
        )
        calls = ToolCalls(
            self._options.tools if cell.may_call_tools else {}, execution, lambda: runtime.settings.scrubber
        )
        results: transfer.Payload | None = None

        def receive(output: messages.Output) -> None:
            nonlocal results
            if isinstance(output, messages.ToolCall):
                results = results or transfer.Payload(worker.kernel)
                calls.start(_serve_tool_call(calls, results, output, facts))
            else:
                transcript.receive(output)

        self._running, self._guard = worker.kernel, worker.kernel.guard
        if not worker.kernel.commands:
            self._guard.restart_peak()
        runtime.link.turn.share()
        try:
            answer = await worker.request(request, timeout, receive)
        finally:
            runtime.link.turn.share(False)
            calls.abandon()
            self._running = None
            if results:
                await results.discard()
        if answer.reply.started and not cell.number:
            runtime.history.cell_ran()
        if answer.reply.started:
            self._report.add(*worker.kernel.activity.take_notices())
        return answer

    async def _begin(self, worker: Worker, cell: Cell, timeout: float) -> Answer[CellReply] | None:
        """Makes sure of what a rollback returns to, and announces uploads. Returns an answer if the worker has died."""
        runtime = self._runtime
        if cell.input_files:
            await self._file_calls.write_all(cell.input_files)
        # Seeds came with this call, and a rollback must not take them back.
        is_python = cell.language.family == PYTHON
        snapshot = await runtime.take_snapshot(confirmed=cell.options.atomic) if is_python else None
        await runtime.files.begin_cell()
        if snapshot and snapshot.reply.died is not None:
            return snapshot.instead(CellReply(**dict(snapshot.reply)))
        if snapshot and cell.options.atomic and (problem := snapshot.fault):
            raise KernelError(f"The cell was not run, since atomic=True and no snapshot could be taken: {problem}")
        self.report_added_files()
        if uploads := self._report.uploads:
            self._report.add(*await announce(uploads, runtime.files.folder, worker.kernel, cell.code, timeout))
            self._report.uploads = {}
        return None

    async def _conclude(self, cell: Cell, answer: Answer[CellReply]) -> Changes:
        """Keeps or takes back what the cell did, and returns the changes to files that stand."""
        runtime, history = self._runtime, self._runtime.history
        language, cause = cell.language.family, _cause_for_rollback(cell, answer)
        if language == PYTHON and answer.reply.died is None and cause and history.is_current:
            await runtime.roll_back(language, cause, is_cell=True)
        if history.is_cell_rolled_back:
            runtime.files.end_cell()
            return await runtime.files.changes() if runtime.files.layout.directory else Changes()
        changes = await runtime.files.changes()
        if cell.number:
            await runtime.apply(history.assigned(language))
            return changes
        seeds, is_freezing = runtime.seeds.sent.get(PYTHON, {}), answer.reply.freezing
        await runtime.apply(history.cell_kept(language, cell.language.name, seeds, is_freezing=is_freezing))
        return changes

    def _finish_kept_cell(self, cell: Cell) -> None:
        """Comes after lineage has taken what it needs from the copies of the files as they were before the cell."""
        history = self._runtime.history
        if cell.language.family == PYTHON and PYTHON in history.languages and history.depth:
            self.settle_later(after_cell=True)
        else:
            self._runtime.files.end_cell()


def _cause_for_rollback(cell: Cell, answer: Answer[CellReply]) -> str | None:
    """Returns why a cell has to be rolled back although its worker has survived, if it has to."""
    if answer.stop_reason not in (None, "timeout", "interrupted"):
        return "The cell went past a limit."
    failed = answer.stop_reason or answer.reply.exit_code or answer.reply.error
    return "The cell was atomic, and failed." if cell.options.atomic and failed else None


async def _serve_tool_call(
    calls: ToolCalls, results: transfer.Payload, call: messages.ToolCall, facts: CellFacts
) -> None:
    """Runs a host function, whose arguments and result are files in the kernel's exchange folder."""
    kernel, name = results.kernel, str(call.number)
    answers = facts.answers.setdefault(call.tool[:200], {})
    answers[call.number] = None
    raised = await calls.call(call.tool, lambda: kernel.exchange.open_read(call.file), lambda: results.create(name))
    if not raised and facts.room > 0:
        with contextlib.suppress(WorkspaceError), results.open(name) as file:
            answer = await background.offload(file.read, facts.room)
            facts.room -= len(answer)
            answers[call.number] = answer if facts.room > 0 else None
    kernel.tell(requests.ToolResult(call.number, results.inside(name), raised.model_dump() if raised else None))
