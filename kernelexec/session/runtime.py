"""Keeps a session's kernel ready, recovers it when a worker dies, and carries out its history's actions."""

import functools
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Literal, Protocol

from kernelexec.backends.report import Report
from kernelexec.backends.seeds import Seed, SessionSeeds
from kernelexec.errors import KernelError, KernelExecError, KernelStartError, PackageError, VariableError
from kernelexec.kernel import messages, requests
from kernelexec.kernel.connection import Kernel, OnOutput
from kernelexec.kernel.languages import PYTHON, Language
from kernelexec.kernel.replies import Answer, LookupReply, R, Reply
from kernelexec.kernel.worker import Worker, describe_unsaved
from kernelexec.lineage.record import Record
from kernelexec.models.notices import Notice, of_kind
from kernelexec.options import Options
from kernelexec.platforms.base import Provisioner
from kernelexec.platforms.folders import Layout
from kernelexec.session.archive import Archive
from kernelexec.session.connections import ConnectionAudit
from kernelexec.session.files import SessionFiles
from kernelexec.session.history import (
    Action,
    Changed,
    History,
    KeepSnapshots,
    ReleaseFiles,
    Snapshot,
    snapshot_is_gone,
)
from kernelexec.session.journal import Journal
from kernelexec.session.link import PoolLink
from kernelexec.session.packages.installer import Installer
from kernelexec.session.settings import SessionSettings
from kernelexec.session.tracking import Tracker
from kernelexec.state.chunks import Content, digests_of
from kernelexec.state.states import Part

WHAT_IS_LEFT = "Variables and imports are gone; the workspace's files and any seeded variables are still there."
_ATTEMPTS = 3
_SNAPSHOT_SECONDS = 30


class Kernels(Protocol):
    """Starts and ends a session's kernels."""

    options: Options
    provisioner: Provisioner
    undo_depth: int

    def new_installer(self) -> Installer: ...
    async def acquire(self, files: SessionFiles, provisioner: Provisioner, *, small: bool) -> Kernel: ...
    async def branch(self, files: SessionFiles, provisioner: Provisioner, parent: Kernel, snapshot: int) -> Kernel: ...
    async def release(self, kernel: Kernel, keep_in: Layout | None) -> None: ...
    def require_room(self, layout: Layout, kernel: Kernel | None, growth: int, at_most: int | None) -> int | None: ...


class Runtime:
    """One session's kernel. It reports each event to `history`, which decides what follows."""

    def __init__(
        self,
        link: PoolLink,
        kernels: Kernels,
        settings: SessionSettings,
        files: SessionFiles,
        report: Report,
        archive: Archive,
        journal: Journal,
    ) -> None:
        self.kernel: Kernel | None = None
        self.is_small = False
        """This says whether the session's kernels come from the small template."""
        self.gone_back: set[str] = set()
        """With no autosave, these languages have gone back to a save of any age, and no result has said so yet."""
        self.files = files
        self.seeds = SessionSeeds()
        self.archive = archive
        self.history = History(kernels.undo_depth, archive.execution_count)
        self.installer = kernels.new_installer()
        self._on_change: Callable[[], None] = lambda: None
        self.kernels = kernels
        self.report = report
        self.journal = journal
        self.tracker = Tracker(files, settings, archive.stored, journal)
        self.options = kernels.options
        self.settings = settings
        self.link = link
        self._connections = ConnectionAudit(link.session_id, link.emit)

    @property
    def languages(self) -> set[str]:
        """Returns the languages that have variables, live or saved."""
        return self.history.changed_languages | self.archive.parts.keys()

    @property
    def savable_languages(self) -> set[str]:
        """Returns the changed languages whose state can be saved."""
        return {each for each in self.history.changed_languages if self.language(each).can_save}

    @property
    def due_languages(self) -> set[str]:
        """Returns the languages that an autosave has to save."""
        return self.savable_languages & self.archive.unsaved.languages

    def follow_changes(self, on_change: Callable[[], None]) -> None:
        """Has `on_change` called whenever a language's variables have changed."""
        self._on_change = on_change

    async def update_secrets(self) -> None:
        """Puts the session's present secrets in force, also for the clients that are connected already."""
        if gateway := self.kernel and self.kernel.gateway:
            gateway.use_secrets(self.settings.secrets, self.settings.scrubber)
            await gateway.end_outdated_tunnels()

    async def take_network_notices(self) -> list[str]:
        """Returns what a model should know of the connections since this was last called."""
        gateway = self.kernel and self.kernel.gateway
        return await gateway.take_notices() if gateway else []

    def language(self, name: str) -> Language:
        return self.kernels.provisioner.languages.get(name)

    def worker(self, language: str) -> Worker:
        assert self.kernel
        return Worker(self.kernel, self.language(language), self.settings.timeout())

    async def apply(self, actions: list[Action]) -> None:
        """Carries out the actions that the history has returned for an event."""
        for action in actions:
            match action:
                case KeepSnapshots(latest, earlier) if self.kernel:
                    self.kernel.activity.note_checkpoints(len(self.history.pinned))
                    self.kernel.tell(requests.Keep(latest, earlier))
                case ReleaseFiles(step):
                    await self.files.release(step)
                case Changed(language):
                    self.archive.unsaved.changed(language, self.history.execution_count)
                    self._on_change()
                case Notice(kind):
                    self.report.add(action, is_loss=kind == "lost")

    async def ask(
        self,
        language: str,
        ask: Callable[[Worker], Awaitable[Answer[R]]],
        *,
        new_seeds: Collection[str] = (),
        is_cell: bool = False,
    ) -> Answer[R]:
        """Asks a ready worker. If it turns out to have died while idle, nothing ran, so its successor is asked."""
        for _ in range(_ATTEMPTS):
            answer = await ask(await self.prepare(language, new_seeds))
            await self.notice_death(language, answer, is_cell=is_cell)
            if not answer.died_while_idle:
                break
        return answer

    async def query(self, request: requests.Request[R], language: str = PYTHON) -> R:
        """Asks a worker something that changes nothing."""
        answer = await self.ask(language, lambda worker: worker.request(request))
        if problem := answer.fault:
            raise KernelError(f"The kernel could not answer: {problem}")
        return answer.reply

    async def prepare(self, language: str, new_seeds: Collection[str] = ()) -> Worker:
        """Returns a language's worker, started and with its saved variables and its seeds."""
        self.archive.require_whole()
        for _ in range(_ATTEMPTS):
            await self.require_kernel()
            worker = self.worker(language)
            if language not in self.history.languages:
                await self._begin(worker, language)
            if await self._send_seeds(worker, language, new_seeds):
                return worker
        raise KernelError("The kernel keeps dying before it can run anything")

    async def lineage(self) -> Record:
        """Returns the session's lineage as it is now. Starting a worker shows if that has lost its latest cells."""
        steps = (await self.tracker.record()).graph.steps
        for language in sorted({step.family for step in steps if step.kind != "file"} - self.history.languages):
            await self.tracker.worker_started(language, getattr(self.archive.parts.get(language), "cell", None))
        return await self.tracker.up_to_date(self.history.execution_count)

    async def require_kernel(self) -> Kernel:
        """Returns a live kernel, and starts one if need be."""
        if self.kernel and not self.kernel.is_alive:
            await self.lose_kernel(f"The kernel {self.kernel.failure}.")
        return self.kernel or self._use(
            await self.kernels.acquire(self.files, self.settings.provisioner, small=self.is_small)
        )

    async def start_as_branch(self, parent: Kernel, snapshot: Snapshot, *, reseed: bool) -> bool:
        """Starts the session's first kernel from another's snapshot. Returns False if that cannot be done."""
        assert snapshot.number
        try:
            self._use(await self.kernels.branch(self.files, self.settings.provisioner, parent, snapshot.number))
            worker = self.worker(PYTHON)
            reply = await worker.start()
        except KernelStartError:
            reply = None
        if reply is None or reply.error or reply.unfit:
            await self.stop()
            return False
        self.report.add(*describe_unsaved(reply), *await worker.reseed(seeded_too=reseed))
        self.seeds.sent[PYTHON] = dict(snapshot.seeds)
        self.history.worker_started(PYTHON, is_fresh=False)
        await self.apply(self.history.assigned(PYTHON))
        return True

    async def assign(self, worker: Worker, name: str, value: object, *, is_seed: bool = False) -> Answer[LookupReply]:
        """Sets a variable. If the value does not fit in memory, the earlier one comes back from the snapshot."""
        kept: list[Content | None] = []
        answer, is_earlier_gone = await worker.set_variable(
            name, value, lambda file: kept.append(self.tracker.copies.keep_file(file))
        )
        family = worker.language.family
        if not answer.fault and (family == PYTHON or not is_seed or PYTHON not in self.languages):
            await self.tracker.add_value(self.history.execution_count, family, name, kept[0])
        if is_earlier_gone and not (self.history.is_current and await self._restore_latest(is_cell=False)):
            self.report.add(Notice("left_out", f"A value for `{name}` was too large, and its earlier value is gone."))
            await self.apply(self.history.assigned(PYTHON))
        return answer

    async def take_snapshot(self, *, confirmed: bool = False) -> Answer[Reply] | None:
        """Takes a snapshot of the Python worker, unless the history needs none."""
        number = self.history.snapshot_to_take(confirmed=confirmed)
        if number is None:
            return None
        answer = await self.worker(PYTHON).request(requests.Snapshot(number), _SNAPSHOT_SECONDS)
        if not answer.fault:
            await self.apply(self.history.snapshot_taken(number, self.seeds.sent[PYTHON]))
        return answer

    async def snapshot_now(self) -> Snapshot | None:
        """Takes a new snapshot of a running Python worker, since threads may have worked after the last cell."""
        if PYTHON not in self.history.languages:
            return None
        self.history.snapshot_outdated()
        if answer := await self.take_snapshot():
            await self.notice_death(PYTHON, answer)
        return self.history.head.snapshot

    async def go_back(
        self,
        snapshot: Snapshot,
        put_files_back: Callable[[], Awaitable[list[Notice]]],
        tell_history: Callable[[], list[Action]],
    ) -> Literal["done", "only_files", "nothing"]:
        """Has a snapshot take the Python worker's place, for a rollback, an undo or a restore. Returns what went back.

        The files go back once the old worker cannot write, and before the new one opens its own again.
        """
        worker = self.worker(PYTHON)
        if not await worker.replace(snapshot.number):
            return "nothing"
        notices = await put_files_back()
        if self.kernel is None:
            return "only_files"
        try:
            reply = await worker.start()
            if reply.unfit:
                notices += await worker.move_to_fresh_process(snapshot.number)
        except KernelStartError as error:
            self.report.add(Notice("not_rolled_back", f"The snapshot could not be restored. {error}"))
            return "only_files"
        self.seeds.sent[PYTHON] = dict(snapshot.seeds)
        self.report.add(*notices, *describe_unsaved(reply))
        await self.apply(tell_history())
        return "done"

    async def undo(self, count: int) -> list[int]:
        """Takes back the latest cells, and returns their numbers."""
        plan = self.history.plan_undo(count)
        worker = self.worker(PYTHON)

        async def undo_files() -> list[Notice]:
            return [notice for each in plan.moments[::-1] for notice in await self.files.undo(each.files)]

        outcome = await self.go_back(plan.snapshot, undo_files, lambda: self.history.undone(plan))
        if outcome == "done":
            (await self.tracker.record()).undone(plan.cells[0])
            for moment in reversed(plan.moments):
                await self._return_to(moment.parts)
            return plan.cells
        error: KernelExecError = snapshot_is_gone()
        if outcome == "only_files":
            self.history.only_files_undone(plan)
            problem = f"The kernel died during an undo. Only the files went back to before cell {plan.cells[0]}."
            self.report.add(Notice("undone", problem))
            error = KernelError(problem)
        if worker.kernel.is_alive and not worker.is_running:
            await self.roll_back(PYTHON, "The snapshot for an undo did not wake.", is_cell=False)
        raise error

    def undo_takes_back(self, parts: dict[str, Part | None]) -> None:
        """Has an undo of the latest cell return other languages to these saved variables."""
        self.history.head.parts = parts
        self.archive.stored.held |= digests_of(part.content for part in parts.values() if part)

    async def _return_to(self, parts: dict[str, Part | None]) -> None:
        for language in parts.keys() & self.history.languages:
            await self.end_worker(language)
        if parts:
            async with self.archive.writing:
                every = self.archive.parts | parts
                await self.archive.commit(parts={language: part for language, part in every.items() if part})

    def require_installed(self, answer: Answer[Reply]) -> None:
        if problem := answer.fault:
            raise PackageError(f"The packages could not be installed: {problem}")
        self.report.add(*of_kind("packages", answer.reply.notices))

    async def notice_death(self, language: str, answer: Answer[Reply], *, is_cell: bool = False) -> None:
        """Recovers the session if an answer says that its worker has died."""
        if answer.reply.died is None:
            return
        if answer.stop_reason in ("timeout", "interrupted") and not answer.failure:
            cause = "The code ignored the interrupt, so the kernel was killed."
        elif is_cell and answer.reply.started and answer.violation:
            cause = f"The kernel {answer.failure or 'was killed'}."  # The cell's error names the limit.
        else:
            cause = f"The kernel {answer.death}{'' if answer.reply.started else ' while idle'}."
        if answer.failure:
            await self.lose_kernel(cause)
        else:
            await self.roll_back(language, cause, is_cell=is_cell and answer.reply.started)

    async def roll_back(self, language: str, cause: str, *, is_cell: bool) -> None:
        """Replaces a worker with the latest snapshot, or failing that with a fresh one, and reports which."""
        worker, exact = self.worker(language), self.history.is_current
        if language == PYTHON and await self._restore_latest(is_cell=is_cell):
            if is_cell and exact:
                self.report.rolled_back(f"{cause} The session was rolled back to before this cell.")
            else:
                self.report.add(Notice("restored", f"{cause} The session was restored from a snapshot."))
        elif not worker.kernel.is_alive:
            await self.lose_kernel(f"{cause} The kernel then {worker.kernel.failure}.")
        elif worker.is_running:
            self.report.add(
                Notice("not_rolled_back", f"{cause} There was no snapshot to roll back to, so its effects stand.")
            )
        else:
            await self.lose(language, cause)

    async def lose(self, language: str, cause: str, *, alone: bool = True) -> None:
        """Gives up a language's live state, and reports what the session goes on from."""
        was_unsaved = language in self.due_languages
        await self._forget(language)
        if language == PYTHON:
            async with self.archive.writing:  # An autosave in progress decides which cell the variables come back from.
                pass
        part = self.archive.parts.get(language)
        if part and was_unsaved and not self.archive.stored.is_durable:
            self.gone_back.add(language)
        left = f"Variables are as they were saved after cell {part.cell}." if part else WHAT_IS_LEFT
        others = " Other languages keep their state." if self.history.languages and alone else ""
        self.link.emit_change("lost", f"{language}: {cause}")
        self.report.lost(f"{cause} The session now has a fresh {language} kernel. {left}{others}")

    async def lose_kernel(self, cause: str) -> None:
        for language in sorted(self.history.languages):
            await self.lose(language, cause, alone=False)
        await self.stop()

    async def finish(self, *, is_saved: bool = False, on_output: OnOutput | None = None) -> list[Notice]:
        """Lets the workers exit as programs do, before their kernel is stopped on purpose. Returns notices."""
        notices = []
        for language in sorted(self.history.languages) if self.kernel and self.kernel.unfinished else ():
            unsaved = (self.archive.unsaved.left_out(language) or ()) if is_saved else None
            notices += await self.worker(language).finish(unsaved, on_output or _log_exit_output)
            self.files.expect_changes()
        return notices

    async def stop(self, *, keep_files: bool = True) -> None:
        """Ends the kernel. The next request starts another."""
        kernel, self.kernel = self.kernel, None
        self.history.kernel_ended()
        self.archive.stored.held = set()
        self.files.use_kernel(None)
        for language in list(self.history.languages):
            await self._forget(language)
        if kernel:
            try:
                await self.kernels.release(kernel, self.files.layout if keep_files else None)
            except (OSError, KernelExecError) as error:
                self.report.add(Notice("files", f"The files in the temporary folder could not be kept: {error}"))

    async def end_worker(self, language: str) -> None:
        """Ends a language's worker. The next request starts another, with the saved variables."""
        if not await self.worker(language).replace(None):
            await self.stop()
        await self._forget(language)

    def _use(self, kernel: Kernel) -> Kernel:
        self.kernel = kernel
        if kernel.gateway:
            kernel.gateway.use_secrets(self.settings.secrets, self.settings.scrubber)
            kernel.gateway.on_connection = self._connections.note
        self.link.emit_change("started")
        self.files.use_kernel(kernel)
        kernel.follow_snapshots(self.history.snapshot_missed)
        return kernel

    async def _restore_latest(self, *, is_cell: bool) -> bool:
        """Returns whether the latest snapshot has replaced the worker. Files go back only if a cell began there."""
        snapshot, was_current = self.history.latest, self.history.is_current
        if snapshot is None:
            return False

        async def roll_back_files() -> list[Notice]:
            return await self.files.roll_back() if was_current and is_cell else []

        event = functools.partial(self.history.rolled_back, snapshot, was_current=was_current, is_cell=is_cell)
        is_done = await self.go_back(snapshot, roll_back_files, event) == "done"
        if is_done and not was_current:
            await self.tracker.worker_started(PYTHON, snapshot.cell if snapshot.number else None)
        return is_done

    async def _forget(self, language: str) -> None:
        self.seeds.sent.pop(language, None)
        self.archive.unsaved.outdated(language)
        await self.apply(self.history.worker_lost(language))

    async def _begin(self, worker: Worker, language: str) -> None:
        if self.installer.lacks_shared:
            await self.worker(PYTHON).start()
            self.require_installed(await self.installer.use_shared(worker.kernel))
        await worker.start()
        part = await self.archive.load(worker, language)
        self.history.worker_started(language, is_fresh=part is None)
        await self.tracker.worker_started(language, part.cell if part else None)
        if part:
            self.seeds.sent[language] = dict(part.seeds)
        if part and part.changes_on_load:  # The worker no longer holds what is saved.
            await self.apply(self.history.assigned(language))

    async def _send_seeds(self, worker: Worker, language: str, new_seeds: Collection[str]) -> bool:
        """Sends the seeds that a worker lacks. Returns False if it died on the way, which took them back."""
        for seed in self.seeds.unsent(language):
            if not worker.language.holds(seed.value):
                self._pass_over(seed, language)
                continue
            answer = None
            try:
                answer = await self.assign(worker, seed.name, seed.value, is_seed=True)
                await self.notice_death(language, answer)
                if not answer.died_while_idle:
                    require_sent(answer, seed.name)
                    self.seeds.mark_sent(language, seed)
                    await self.apply(self.history.assigned(language))
                    self.journal.add_inputs(variables={seed.name: type(seed.value).__name__})
            except VariableError as error:
                if language != PYTHON:
                    self._pass_over(seed, language)
                else:
                    self.seeds.withdraw(seed)
                    if seed.name in new_seeds:
                        raise
                    self.report.add(Notice("seeds", str(error)))
            if answer and answer.reply.died is not None:
                return False
        return True

    def _pass_over(self, seed: Seed, language: str) -> None:
        self.seeds.mark_sent(language, seed)
        text = f"The seeded variable `{seed.name}` ({type(seed.value).__name__}) is not available in {language}."
        self.report.add(Notice("seeds", text))


def _log_exit_output(output: messages.Output) -> None:
    if isinstance(output, messages.Stream):
        logging.getLogger("kernelexec.exit").info("%s", output.text + output.tail, extra={"stream": output.name})


def require_sent(answer: Answer[Reply], name: str) -> None:
    if problem := answer.fault:
        raise VariableError(f"The value of {name!r} cannot be sent: {problem}")
