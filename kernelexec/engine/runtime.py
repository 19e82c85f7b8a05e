"""Keeps a session's kernel ready: started, restored, seeded, and recovered when a worker dies."""

import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Protocol

from kernelexec.backend.seeds import Seed, SeedBook
from kernelexec.client import outcome
from kernelexec.client.kernel import Answer, Kernel
from kernelexec.client.worker import Worker, died_while_idle, fault
from kernelexec.engine.archive import Archive
from kernelexec.engine.files import SessionFiles
from kernelexec.engine.journal import Journal
from kernelexec.engine.report import THIS_CELL, Report
from kernelexec.engine.timeline import Timeline
from kernelexec.errors import KernelError, KernelExecError, PackageError, VariableError
from kernelexec.languages import PYTHON, Language
from kernelexec.launchers.base import Provisioner
from kernelexec.launchers.site import Site
from kernelexec.options import Options
from kernelexec.packages.installer import Installer

Ask = Callable[[Worker], Awaitable[Answer]]

WHAT_IS_LEFT = "Variables and imports are gone; the workspace's files and any seeded variables are still there."
_ATTEMPTS = 3


class Kernels(Protocol):
    """Where a session's kernels come from."""

    options: Options
    provisioner: Provisioner
    undo_depth: int

    def new_installer(self) -> Installer: ...
    async def acquire(self, files: SessionFiles) -> Kernel: ...
    async def release(self, kernel: Kernel, heir: Site | None) -> None: ...
    def require_room(self, site: Site, kernel: Kernel | None, growth: int) -> None: ...


class Runtime:
    def __init__(
        self,
        kernels: Kernels,
        files: SessionFiles,
        seeds: SeedBook,
        report: Report,
        archive: Archive | None,
        journal: Journal,
    ) -> None:
        self._journal = journal
        self.kernel: Kernel | None = None
        self.files = files
        self.seeds = seeds
        self.archive = archive
        self.execution_count = archive.execution_count if archive else 0
        self.timeline = Timeline(kernels.undo_depth, files, seeds, report)
        self.installer = kernels.new_installer()
        self.languages: set[str] = set()
        """Those whose worker holds the session's state."""
        self.was_rolled_back = False
        """Whether the latest cell was."""
        self.observers: list[Callable[[str], None]] = []
        """Each is told of a language whose state has a change to save."""
        self.versions: Counter[str] = Counter()
        """For each language, goes up whenever its state changes or is lost."""
        self._changed: set[str] = set()
        self._kernels = kernels
        self._report = report

    @property
    def changed_languages(self) -> set[str]:
        """Those whose worker holds more than it started with. A worker that has only been read from does not."""
        return self._changed & self.languages

    def language(self, name: str) -> Language:
        return self._kernels.provisioner.languages.get(name)

    def worker(self, language: str) -> Worker:
        assert self.kernel
        return Worker(self.kernel, self.language(language), self._kernels.options.timeout)

    def on_change(self, language: str) -> None:
        self._changed.add(language)
        self.versions[language] += 1
        for observer in self.observers:
            observer(language)

    async def ask(self, language: str, ask: Ask, *, new_seeds: Collection[str] = (), is_cell: bool = False) -> Answer:
        """Asks a ready worker. If it turns out to have died while idle, nothing ran, so its successor is asked."""
        for _ in range(_ATTEMPTS):
            answer = await ask(await self.prepare(language, new_seeds))
            await self.notice_death(language, answer, is_cell=is_cell)
            if not died_while_idle(answer):
                break
        return answer

    async def prepare(self, language: str, new_seeds: Collection[str] = ()) -> Worker:
        if self.archive and self.archive.damage:
            raise self.archive.damage
        for _ in range(_ATTEMPTS):
            if self.kernel and not self.kernel.is_alive:
                await self.lose_kernel(f"The kernel {self.kernel.failure}.")
            if self.kernel is None:
                self.kernel = await self._kernels.acquire(self.files)
            worker = self.worker(language)
            if language not in self.languages:
                await self._begin(worker, language)
            if await self._send_seeds(worker, language, new_seeds):
                return worker
        raise KernelError("The kernel keeps dying before it can run anything")

    async def write_files(self, files: Mapping[Any, bytes | str]) -> None:
        """Writes files from the host, unless they would take the session past `max_disk`."""
        await self.files.write_all(files, functools.partial(self._kernels.require_room, self.files.site, self.kernel))

    async def assign(self, worker: Worker, name: str, value: object) -> Answer:
        """Sets a variable. If the value does not fit in memory, the earlier one comes back from the snapshot."""
        answer = await worker.set_variable(name, value)
        if answer.reply.incomplete and not (
            self.timeline.is_current and await self.timeline.roll_back(worker, with_files=False)
        ):
            self._report.add(f"A value for `{name}` was too large, and its earlier value is gone.")
            self.note_assignment(PYTHON, None)
        return answer

    def note_assignment(self, language: str, name: str | None) -> None:
        if language == PYTHON:
            self.timeline.note_assignment(name)
        self.on_change(language)

    def require_installed(self, answer: Answer) -> None:
        if problem := fault(answer):
            raise PackageError(f"The packages could not be installed: {problem}")
        self._report.add(*answer.reply.notices)

    async def notice_death(self, language: str, answer: Answer, *, is_cell: bool = False) -> None:
        if answer.reply.died is None:
            return
        if answer.stop_reason in ("timeout", "interrupted") and not answer.failure:
            cause = "The code ignored the interrupt, so the kernel was killed."
        elif is_cell and answer.reply.started and answer.breach:
            cause = "The kernel was killed."  # The cell's error names the limit.
        else:
            cause = f"The kernel {outcome.describe_death(answer)}{'' if answer.reply.started else ' while idle'}."
        if answer.failure:
            await self.lose_kernel(cause)
        else:
            await self.roll_back(language, cause, is_cell=is_cell and answer.reply.started)

    async def roll_back(self, language: str, cause: str, *, is_cell: bool) -> bool:
        """Whether the latest snapshot took the worker's place."""
        worker, exact = self.worker(language), self.timeline.is_current
        if language == PYTHON and await self.timeline.roll_back(worker, with_files=is_cell):
            if is_cell:
                self.was_rolled_back = exact
                self._report.rolled_back()
            result = f"rolled back to before {THIS_CELL}" if is_cell and exact else "restored from a snapshot"
            self._report.add(f"{cause} The session was {result}.")
            if not exact:
                self.on_change(language)
            return True
        if not worker.kernel.is_alive:
            await self.lose_kernel(f"{cause} The kernel then {worker.kernel.failure}.")
        elif worker.is_running:
            self._report.add(f"{cause} There was no snapshot to roll back to, so its effects stand.")
        else:
            await self.lose(language, cause)
        return False

    async def lose(self, language: str, cause: str, *, alone: bool = True) -> None:
        await self._forget(language)
        part = self.archive.part(language) if self.archive else None
        left = f"Variables are as they were saved after cell {part.cell}." if part else WHAT_IS_LEFT
        others = " Other languages keep their state." * bool(self.languages and alone)
        self._report.lost(f"{cause} The session now has a fresh {language} kernel. {left}{others}")

    async def lose_kernel(self, cause: str) -> None:
        for language in sorted(self.languages):
            await self.lose(language, cause, alone=False)
        await self.stop()

    async def stop(self, *, keep_files: bool = True) -> None:
        kernel, self.kernel = self.kernel, None
        for language in list(self.languages):
            await self._forget(language)
        if kernel:
            try:
                await self._kernels.release(kernel, self.files.site if keep_files else None)
            except (OSError, KernelExecError) as error:
                self._report.add(f"The files in the temporary folder could not be kept: {error}")

    async def _forget(self, language: str) -> None:
        self.languages.discard(language)
        self._changed.discard(language)
        self.versions[language] += 1
        self.seeds.sent.pop(language, None)
        if language == PYTHON:
            self.timeline.latest, self.timeline.is_current = None, False
            await self.timeline.forget_steps("the kernel was restarted")

    async def _begin(self, worker: Worker, language: str) -> None:
        if self.installer.lacks_shared:
            await self.worker(PYTHON).start()
            self.require_installed(await self.installer.use_shared(worker.kernel))
        await worker.start()
        part = await self.archive.load(worker, language) if self.archive else None
        self.languages.add(language)
        if part:
            self.seeds.sent[language] = dict(part.seeds)
        elif language == PYTHON:
            self.timeline.begin(self.execution_count)

    async def _send_seeds(self, worker: Worker, language: str, new_seeds: Collection[str]) -> bool:
        """Whether the worker has all of them now. A recovery on the way takes back those that were sent."""
        for seed in self.seeds.unsent(language):
            if not worker.language.holds(seed.value):
                self._pass_over(seed, language)
                continue
            answer = None
            try:
                answer = await self.assign(worker, seed.name, seed.value)
                await self.notice_death(language, answer)
                if not died_while_idle(answer):
                    require_sent(answer, seed.name)
                    self.seeds.mark_sent(language, seed)
                    self.note_assignment(language, None)
                    self._journal.add_inputs(variables={seed.name: type(seed.value).__name__})
            except VariableError as error:
                if language != PYTHON:
                    self._pass_over(seed, language)
                else:
                    self.seeds.withdraw(seed)
                    if seed.name in new_seeds:
                        raise
                    self._report.add(str(error))
            if answer and answer.reply.died is not None:
                return False
        return True

    def _pass_over(self, seed: Seed, language: str) -> None:
        self.seeds.mark_sent(language, seed)
        self._report.add(
            f"The seeded variable `{seed.name}` ({type(seed.value).__name__}) is not available in {language}."
        )


def require_sent(answer: Answer, name: str) -> None:
    if problem := fault(answer):
        raise VariableError(f"The value of {name!r} cannot be sent: {problem}")
