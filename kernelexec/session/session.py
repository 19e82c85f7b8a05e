"""One session. The pool lets in one call at a time, and some beside a running cell."""

import logging
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kernelexec.backends.base import SessionBackend
from kernelexec.backends.execution import Execution
from kernelexec.backends.report import Report
from kernelexec.backends.seeds import Seed
from kernelexec.background import offload
from kernelexec.errors import (
    LimitError,
    OptionError,
    ProcessError,
    StateError,
    VariableError,
    VariableNotFoundError,
)
from kernelexec.kernel import requests
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Answer, LookupReply
from kernelexec.lineage.rendering import Renderer
from kernelexec.models import ExecutionResult, TablePage, VariableInfo
from kernelexec.models.notices import Notice, with_notice
from kernelexec.models.usage import Gauges
from kernelexec.platforms.folders import Layout
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.session import description, notebook
from kernelexec.session.archive import Archive
from kernelexec.session.cells import CellRunner, Ran
from kernelexec.session.checkpoints import SessionCheckpoints
from kernelexec.session.file_calls import FileCalls
from kernelexec.session.files import SessionFiles, describe_shared_memory
from kernelexec.session.journal import Journal
from kernelexec.session.link import PoolLink
from kernelexec.session.processes import Processes
from kernelexec.session.runtime import WHAT_IS_LEFT, Kernels, Runtime, require_sent
from kernelexec.session.saving import SessionSaver
from kernelexec.session.scripts import Scripts
from kernelexec.session.settings import SessionSettings
from kernelexec.session.states import States
from kernelexec.session.uploader import Uploader
from kernelexec.state.bucket import BucketSession
from kernelexec.workspace import remove_tree

if TYPE_CHECKING:
    from nbformat import NotebookNode


class LocalSession(SessionBackend):
    """A session whose kernel this process runs. It and its parts have a method for each operation on a session."""

    def __init__(self, link: PoolLink, kernels: Kernels, layout: Layout, report: Report, archive: Archive) -> None:
        """Makes a session that has no kernel yet."""
        self.session_id = link.session_id
        undo_bytes = int(kernels.options.max_undo_disk * 2**20) if kernels.undo_depth else None
        aliases = kernels.provisioner.workspace_aliases(layout.directory)
        self.files = SessionFiles(layout, archive.stored, aliases, undo_bytes)
        self.journal = Journal(layout.journal)
        self.settings = SessionSettings(link, kernels.options, kernels.provisioner, self.files)
        self.runtime = Runtime(link, kernels, self.settings, self.files, report, archive, self.journal)
        self._archive = archive
        self.report = report
        self._execution: Execution | None = None
        self.file_calls = FileCalls(self.runtime)
        self.processes = Processes(self.runtime, self._kernel_for_command, lambda: self.has_cell)
        self.cells = CellRunner(self.runtime, self.file_calls)
        self.saver = SessionSaver(self.runtime)
        stored = archive.stored
        self.uploader = Uploader(self.runtime, self.saver, stored) if isinstance(stored, BucketSession) else None
        self.scripts = Scripts(self.runtime)
        self.guest: LocalSession | None = None
        """This temporary session is running code for this one."""
        self.is_stopping = False
        """An interrupt has come since the present call began, which may run several cells."""
        self.states = States(self.runtime, self.saver)
        self.checkpointer = SessionCheckpoints(self.runtime, self.states)

    @property
    def is_durable(self) -> bool:
        """Tells whether the session is in a `state_dir`, and so outlasts this process."""
        return self._archive.stored.is_durable

    @property
    def is_in_folder(self) -> bool:
        """Tells whether the session's own folder is in a `state_dir`, where closing it leaves what is saved."""
        return self.is_durable and not self.uploader

    @property
    def has_cell(self) -> bool:
        return self._execution is not None

    def _parts(self) -> Iterable[object]:
        return self, self.file_calls, self.processes, self.checkpointer, self.scripts

    def note_use(self) -> None:
        self._archive.last_used = time.time()
        if self.uploader:
            self.uploader.note_use()

    def require_directory(self, directory: Path) -> None:
        if directory.resolve() != self.files.layout.workspace.resolve():
            raise OptionError(f"Session {self.session_id!r} already has a workspace, and cannot move to {directory}")

    async def run(self, execution: Execution) -> ExecutionResult:
        self._execution = execution
        count = execution.count_before = self.runtime.history.execution_count
        try:
            await self.offer_seeds(execution.seeds)
            await description.prepare_magics(self.runtime, self.file_calls, self.scripts, execution.cell)
            result = await self.cells.run(execution)
            is_rolled_back = self.runtime.history.is_cell_rolled_back
            if is_rolled_back and (gone := await description.undefined_names(self.runtime, execution.cell.code)):
                result = with_notice(result, "rolled_back", gone)
            self.runtime.gone_back.clear()
            # Even a cell that changed nothing has used up its number.
            self._archive.unsaved.reached(result.execution_count)
            if not execution.cell.is_counted:
                self.runtime.history.cell_not_counted(count)
            return result
        finally:
            self._execution = None

    async def run_again(self, execution: Execution) -> Ran:
        """Runs a cell as a part of a rerun."""
        self._execution = execution
        try:
            return await self.cells.run_unrecorded(execution)
        finally:
            self._execution = None

    def interrupt(self) -> bool:
        self.is_stopping = True
        if self.guest:
            self.guest.interrupt()
            return True
        if self._execution:
            self._execution.is_cancelled = True
            self.cells.interrupt()
        return self.runtime.installer.interrupt() or self._execution is not None

    async def offer_seeds(self, seeds: Mapping[str, Seed]) -> None:
        """Takes seeds, which reach the kernel before its next request."""
        await self.runtime.seeds.offer(seeds)

    async def configure(self, options: SessionOptions, before_restart: bool) -> None:
        if not self.settings.has(options):
            keeps_kernel = bool(self.runtime.kernel or self._execution) and not before_restart
            await self.settings.update(options, keeps_kernel=keeps_kernel, sync=self.is_in_folder)
            await self.runtime.update_secrets()

    async def get_gauges(self) -> Gauges:
        kernel = self.runtime.kernel
        seconds, memory = await kernel.guard.measure() if kernel else (0, 0)
        disk = sum(file.size for file in await self.file_calls.list_files())
        return Gauges(cpu_seconds=seconds, memory=int(memory), disk=disk)

    async def _kernel_for_command(self) -> Kernel:
        runtime = self.runtime
        if self._execution:  # The cell's own call sees to a kernel that has died.
            if runtime.kernel is None:
                raise ProcessError("The kernel has just ended. Send the command again.")
            return runtime.kernel
        await self.cells.settled()
        await runtime.installer.wait_for_shared()
        return await runtime.require_kernel()

    async def install(self, packages: list[str]) -> None:
        runtime = self.runtime
        answer = await runtime.ask(PYTHON, lambda worker: runtime.installer.install(worker.kernel, packages))
        runtime.require_installed(answer)

    async def set_variable(self, name: str, value: object, language: str) -> None:
        runtime, found = self.runtime, self.runtime.language(language)
        if not found.holds(value):
            raise VariableError(
                f"The value of {name!r} cannot be sent: {found.name} cannot hold this {type(value).__name__}"
            )
        require_sent(await runtime.ask(found.family, lambda worker: runtime.assign(worker, name, value)), name)
        await runtime.apply(runtime.history.assigned(found.family, name))
        self.journal.add_inputs(variables={name: type(value).__name__})
        await self.cells.frames.lend_for_table(found.family, name)
        if found.family == PYTHON:
            self.cells.settle_later()

    async def get_variable(self, name: str, language: str) -> object:
        allow_pickle, family = self.runtime.kernels.provisioner.is_trusted, self.runtime.language(language).family
        found: list[object] = []
        await self.cells.frames.lend_for_table(family, name)
        answer = await self.runtime.ask(
            family, lambda worker: worker.get_variable(name, found, allow_pickle=allow_pickle)
        )
        self._require_read(name, family, answer)
        if self.report.state == "lost" and await offload(self.runtime.seeds.has_come_back, name, found[0]):
            raise VariableError(f"Only the seed of {name!r} is left. {' '.join(self.report.texts)} See CHANGELOG.md.")
        return found[0]

    async def table(self, name: str, offset: int, limit: int, sort: str | None, descending: bool) -> TablePage:
        await self.cells.frames.lend_for_table(PYTHON, name)
        request = requests.GetTable(name, offset, limit, sort, descending)
        answer = await self.runtime.ask(PYTHON, lambda worker: worker.request(request))
        self._require_read(name, PYTHON, answer)
        if answer.reply.page is None:
            raise LimitError(f"A page is limited to {answer.reply.too_large}. Ask for fewer rows of {name!r}.")
        return answer.reply.page

    def _require_read(self, name: str, family: str, answer: Answer[LookupReply]) -> None:
        if problem := answer.fault:
            raise VariableError(f"The value of {name!r} cannot be read: {problem}")
        if answer.reply.missing:
            raise VariableNotFoundError(f"Session {self.session_id!r} has no variable {name!r}")
        if family in self.runtime.gone_back:
            advice = "Run a cell, which tells the model too, to go on from there (see CHANGELOG.md)."
            raise VariableError(f"Only an earlier value of {name!r} is left. {' '.join(self.report.texts)} {advice}")

    async def variables(self, language: str) -> list[VariableInfo]:
        return (await self.runtime.query(requests.Variables(), self.runtime.language(language).family)).variables

    async def to_notebook(self) -> "NotebookNode":
        graph = (await self.runtime.tracker.record()).graph
        return await offload(notebook.to_notebook, self.journal, Renderer(graph, self.files.folder.aliases, {}))

    async def describe(self, max_chars: int) -> str:
        return await description.describe(self.runtime, self.file_calls, max_chars)

    async def undo(self, steps: int) -> None:
        self.journal.mark_undone(await self.runtime.undo(steps))

    async def restart(self) -> None:
        runtime, archive = self.runtime, self._archive
        notice = Notice("restarted", f"The session was restarted. {WHAT_IS_LEFT}")
        live, count = set(runtime.history.languages), runtime.history.execution_count
        may_be_unreadable = bool(archive.damage or archive.parts.keys() - live)
        self.report.add(*await runtime.finish())
        await runtime.stop()
        try:
            async with archive.writing:
                await archive.start_afresh(self.files.layout.directory, count, notice, keep_old=may_be_unreadable)
        except StateError:
            for language in sorted(live):
                await runtime.lose(language, "A restart could not be saved.", alone=False)
            raise
        self.report.add(notice)
        await runtime.prepare(PYTHON)

    async def restore(self, name: str) -> None:
        await self.states.restore(name, (await self.checkpointer.read(name)).state)
        self.cells.settle_later()

    async def save(self) -> list[str]:
        """Saves all that can be saved before the kernel ends, and returns notices of the rest."""
        history = self.runtime.history
        notices = await self.saver.save(self.runtime.savable_languages)
        self.cells.report_added_files()
        ended = describe_shared_memory(self.files.list_shared_memory())
        if await self.processes.list_processes():
            ended.append(Notice("exit", "Hibernation ended the session's background processes."))
        async with self._archive.writing:
            await self._archive.finish(history.execution_count, history.changed_languages, ended)
        self.report.add(*ended)
        dropped = sorted(history.changed_languages - self._archive.parts.keys())
        return [each.text for each in notices + ended] + [
            f"The state of {language} cannot be saved." for language in dropped
        ]

    async def put_away(self) -> None:
        """Ends the kernel of a session that stays in this process. Its next call loads what `save` has saved."""
        self._archive.report_dropped(self.runtime.history.changed_languages)
        self.report.add(*await self.runtime.finish(is_saved=True))
        await self.runtime.stop()
        self.runtime.is_small = False
        await self.files.put_away()

    async def close(self, *, delete: bool) -> None:
        is_kept = self.is_durable and not delete
        for notice in await self.runtime.finish(is_saved=is_kept):
            logging.getLogger("kernelexec").warning("Session %r: %s", self.session_id, notice.text)
        await self.runtime.stop(keep_files=is_kept)
        await self.saver.stop()
        try:
            if self.uploader:
                await self.uploader.close(delete=delete)
        finally:
            if is_kept and self.is_in_folder:
                await self.files.put_away()
                await offload(remove_tree, self.files.layout.loading)
                await offload(self._archive.stored.close)
            else:
                await offload(self._archive.stored.delete)
