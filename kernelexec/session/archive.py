"""A session's current state in the store: opening it, loading its variables into workers, and replacing them."""

import asyncio
import errno
import os
import secrets
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from kernelexec.backends.report import Report
from kernelexec.backends.seeds import Digests
from kernelexec.background import offload
from kernelexec.errors import KernelStartError, StateError, WorkspaceError
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Answer, LoadReply
from kernelexec.kernel.worker import Worker, describe_unsaved
from kernelexec.models.notices import Notice, as_fields, notices_of, of_kind
from kernelexec.platforms.folders import Layout
from kernelexec.session.files import roots_of
from kernelexec.session.unsaved import UnsavedChanges
from kernelexec.state import upgrade
from kernelexec.state.chunks import Content, DamageError, Piece
from kernelexec.state.manifest import FORMAT, LAST_TIME, RECOVERY_ADVICE, Manifest
from kernelexec.state.outcome import RestoreOutcome
from kernelexec.state.saved import UNISOLATED, SavedSession
from kernelexec.state.states import Part, State
from kernelexec.state.store import Store
from kernelexec.state.stored import StoredSession
from kernelexec.state.writing import explained
from kernelexec.system.machine import machine_memory
from kernelexec.workspace import remove_tree

EXPIRED = "The session had expired, and has started afresh."
UNFINISHED = "The disk filled while the files were being restored. Make room, and the next call finishes the restore."
# A saver can name one chunk many times. No state that fits in memory is larger than this many times that.
_MOST_TIMES_MEMORY = 8


class Archive:
    """One session's current state in the store. `writing` is held to change it."""

    def __init__(self, stored: StoredSession, session_id: str, isolation: str, ttl: float, report: Report) -> None:
        self.stored = stored
        self.unsaved = UnsavedChanges(stored)
        self.last_used = time.time()
        self.execution_count = 0
        """This is the count that the session had when it was opened."""
        self.damage: StateError | None = None
        """This is why the manifest cannot be read. Until it is set aside, nothing here is written."""
        self.writing = asyncio.Lock()
        self._session_id = session_id
        self._isolation = isolation
        self._ttl = ttl
        self._report = report

    @classmethod
    def open(cls, store: Store, session_id: str, isolation: str, ttl: float, report: Report) -> "Archive":
        """Blocks. Takes the session for this process, and reports what became of it since it was last open."""
        saved = store.claim(session_id)
        archive = cls(saved, session_id, isolation, ttl, report)
        try:
            saved.read_manifest()
        except StateError as error:
            archive.damage = error
        if saved.manifest and time.time() > saved.manifest.expires:
            store.expire(saved)
            return cls.open(store, session_id, isolation, ttl, report)
        try:
            saved.admit(isolation)
            with explained(f"Session {session_id!r} cannot be opened"):
                archive._take_over(saved)
        except BaseException:
            saved.abandon()
            raise
        if store.take_expiry(session_id) and saved.is_new:
            report.lost(EXPIRED)
        return archive

    @property
    def parts(self) -> dict[str, Part]:
        """Returns the saved variables, by language."""
        return self.stored.manifest.parts if self.stored.manifest else {}

    @property
    def checkpoint(self) -> str | None:
        """Returns the name of the checkpoint that was made or restored last."""
        return self.stored.manifest.checkpoint if self.stored.manifest else None

    def require_whole(self) -> None:
        if self.damage:
            raise self.damage

    async def load(self, worker: Worker, language: str) -> Part | None:
        """Has a fresh worker load its saved variables, if there are any."""
        if language not in self.parts:
            return None
        with worker.kernel.activity.copying():  # Until a worker that took too much has gone, or it would be blamed.
            return await self._load(worker, language)

    async def _load(self, worker: Worker, language: str) -> Part:
        async with self.writing:
            part = self.parts[language]
            try:
                answer = await self._hand_over(worker, language, part)
            except DamageError as error:
                await worker.replace(None)
                raise StateError(f"{error} {RECOVERY_ADVICE}") from None
            if answer.reply.incomplete:  # The next save would replace the only copy of what failed to load.
                await offload(self.stored.set_aside, "before-incomplete-load")
        if answer.failure:
            raise KernelStartError(f"The kernel {answer.failure} while it loaded the saved session, which is intact")
        if problem := answer.fault:
            await worker.replace(None)  # It may hold a part of the state.
            raise StateError(
                f"The saved session in {self.stored.folder} cannot be loaded: {problem}. {RECOVERY_ADVICE}"
            )
        self._report.add(*describe_unsaved(answer.reply))
        if part.changes_on_load:
            self._report.add(*await worker.reseed(seeded_too=part.reseed))
        return part

    async def known_chunks(self, language: str) -> list[str]:
        """Returns the chunks that a save need not write again."""
        content = self.parts[language].content if language in self.parts else ()
        return await offload(lambda: [it[0] for it in set(content) if it[0] and self.stored.chunks.has((it,))])

    async def add_part(
        self, chunks: Iterable[bytes | Piece], language: str, cell: int, seeds: Digests, memory: int | None
    ) -> None:
        """Replaces a language's saved variables. The kernel is not trusted, so the host names each new chunk itself."""

        def add() -> None:
            known = set(self.parts[language].content if language in self.parts else ())
            content, room = [], _MOST_TIMES_MEMORY * machine_memory()
            with explained("The session could not be saved"), self.stored.chunks.adding() as batch:
                for each in chunks:
                    if not isinstance(each, bytes) and (each not in known or (room := room - each[1]) < 0):
                        raise OSError("the kernel named chunks that it has not been given")
                    content.append(batch.add(each) if isinstance(each, bytes) else each)
            part = Part(content=tuple(content), cell=cell, seeds=dict(seeds), memory=memory)
            count = max(cell, self.stored.manifest.execution_count if self.stored.manifest else 0)
            self._commit(parts=self.parts | {language: part}, execution_count=count)

        try:
            with self.stored.chunks.in_use():
                await offload(add)
        except WorkspaceError as error:
            raise StateError(f"The session could not be saved: {error}") from error

    async def commit(self, **changes: object) -> None:
        """Changes fields of the manifest."""
        await offload(self._commit, **changes)

    async def begin(self, directory: Path | None) -> None:
        """Records that a durable session is open."""
        if self.damage:
            return
        try:
            await self.commit(working_directory=directory and str(directory), languages=[])
        except StateError:
            if self.stored.manifest is None:  # One that was saved before can still be read from a full disk.
                raise

    async def begin_restore(self, state: State, execution_count: int, checkpoint: str | None, *notices: Notice) -> None:
        """Makes a state the current one in one step. A later process finishes its files, unless `end_restore` comes."""

        def begin() -> None:
            manifest = self.next_manifest(
                parts=state.parts,
                languages=[],
                execution_count=execution_count,
                checkpoint=checkpoint,
                **as_fields([*self._report.notices, *notices]),
            )
            self.stored.begin_restore(manifest, state)

        await offload(begin)
        self.unsaved.clear()

    async def finish(self, execution_count: int, languages: Collection[str], notices: list[Notice]) -> None:
        """Records that everything has been saved, with further `notices` for the next result."""
        if not self.damage:
            untold = as_fields([*self._report.notices, *notices])
            await self.commit(execution_count=execution_count, languages=sorted(languages), **untold)
            self.unsaved.clear()

    async def start_afresh(
        self, directory: Path | None, execution_count: int, notice: Notice, *, keep_old: bool
    ) -> None:
        """Drops the saved variables, or with `keep_old` sets them aside. `notice` is saved for the next result."""
        name = f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if keep_old:
            await offload(self.stored.set_aside, name)
        try:
            await self.commit(
                working_directory=directory and str(directory),
                execution_count=execution_count,
                parts={},
                languages=[],
                **as_fields([*self._report.notices, notice]),
            )
        except StateError:
            await offload(remove_tree, self.stored.folder / name)
            raise
        self.damage = None
        self.unsaved.clear()
        await offload(self.stored.forget_kept)
        await offload(self.stored.sweep)

    async def _hand_over(self, worker: Worker, language: str, part: Part) -> Answer[LoadReply]:
        chunks, kernel = self.stored.chunks, worker.kernel
        problem = "The saved variables cannot be handed to the kernel"

        def copy() -> None:
            with explained(problem), payload.create() as file:
                file.writelines(map(chunks.read, part.content))

        def link(folder: Path) -> list[tuple[str, int, int]]:
            with explained(problem):
                _empty(folder)  # A killed host may have left some.
                return chunks.link(part.content, folder)

        async with transfer.payload(kernel) as payload:
            if language != PYTHON or not kernel.loading:  # Other languages' workers may change the file that they load.
                await offload(copy)
                return await worker.load(requests.Load(payload.path_inside, []), part.memory)
            folder, inside = kernel.loading
            try:
                pieces = [(name and f"{inside}/{name}", at, size) for name, at, size in await offload(link, folder)]
                # Side by side, since checking takes about as long as loading.
                loading = worker.load(requests.Load(payload.path_inside, pieces), part.memory)
                checking = offload(chunks.check, part.content)
                answer, damage = await asyncio.gather(loading, checking, return_exceptions=True)
            finally:
                await offload(_empty, folder)
        if isinstance(damage, BaseException):
            raise damage
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _take_over(self, saved: SavedSession) -> None:
        """Finishes or clears away what the last owner had begun."""
        saved.chunks.read_index()
        unsaved = saved.unsaved()
        if not unsaved:
            self.unsaved.clear()  # Takes the room for later notes.
        self.execution_count = max(
            unsaved.cell if unsaved else 0, saved.manifest.execution_count if saved.manifest else 0
        )
        if not saved.manifest:
            return
        try:
            upgrade.upgrade_variables(saved)
            outcome = _finish_restore(saved)
        except DamageError as error:
            saved.manifest, self.damage = None, StateError(f"{error} {RECOVERY_ADVICE}")
            return
        saved.remove_leftovers()
        self.report_saved_notices()
        if outcome:
            self._report.add(*of_kind("files", outcome.notices))
            self.unsaved.clear()
        elif unsaved:
            self.unsaved.languages.update(unsaved.languages)
            self._report_unsaved(unsaved.cell)

    def report_saved_notices(self) -> None:
        """Passes on what the last owner had yet to tell."""
        if manifest := self.stored.manifest:
            self._report.add(*notices_of(manifest), is_loss=manifest.lost)
            self._report.uploads |= manifest.uploads
            self.report_dropped(manifest.languages)

    def report_dropped(self, languages: Collection[str]) -> None:
        """Tells the next result which of the languages that had state before a hibernation have none now."""
        if dropped := sorted(set(languages) - self.parts.keys()):
            self._report.lost(f"The session was hibernated, which did not keep the state of {', '.join(dropped)}.")

    def _report_unsaved(self, last_cell: int) -> None:
        emptied = "" if self._isolation == UNISOLATED else ", and its temporary folder is now empty"
        cause = f"The session was not saved when it was last closed{emptied}."
        for language, part in sorted(self.parts.items()):
            notice = f"{cause} Its {language} variables came back as they were after cell {part.cell}"
            if last_cell > part.cell:
                notice += f", out of {last_cell} that had run; the workspace is as the last of them left it"
            self._report.add(Notice("not_saved", f"{notice}."), is_loss=language in self.unsaved.languages)
        if gone := sorted(self.unsaved.languages - self.parts.keys()):
            self._report.lost(f"{cause} The state of {', '.join(gone)} is gone; its files are still there.")

    def _commit(self, **changes: object) -> None:
        self.stored.commit(self.next_manifest(**changes))

    def next_manifest(self, **changes: object) -> Manifest:
        """Returns the manifest as a commit would write it now."""
        fields = dict(self.stored.manifest or {"session_id": self._session_id, "working_directory": None})
        times = {"last_used": self.last_used, "expires": min(self.last_used + self._ttl, LAST_TIME)}
        # A state is never on disk without the account of what it lacks.
        untold = as_fields(self._report.notices) | {"lost": self._report.state == "lost"}
        own = {"isolation": self._isolation, "format": FORMAT, "uploads": dict(self._report.uploads)}
        return Manifest.model_validate(fields | times | untold | own | changes)


def require_finished(outcome: RestoreOutcome) -> None:
    """Raises if a restore has met a full disk, which unlike its other failures can pass."""
    if {os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)} & set(outcome.failures.values()):
        raise StateError(UNFINISHED)


def _finish_restore(saved: SavedSession) -> RestoreOutcome | None:
    document: Content | None = saved.unfinished_restore()
    if document is None:
        return None
    outcome = saved.files.restore(roots_of(Layout(saved.folder, None)), State.read(saved.chunks, document).files)
    require_finished(outcome)
    return outcome


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        path.unlink()
