"""A session's saved state: opening it, loading it into workers, and replacing it."""

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from kernelexec.backends.local.state_dir import Store
from kernelexec.backends.local.storage import FORMAT, LAST_TIME, RECOVERY_ADVICE, Manifest, Part, SavedSession
from kernelexec.backends.report import Report
from kernelexec.backends.seeds import Digests
from kernelexec.background import offload
from kernelexec.errors import KernelStartError, StateError, WorkspaceError
from kernelexec.kernel import transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.worker import Worker, describe_unsaved, fault
from kernelexec.workspace import remove_tree


class Archive:
    """One session's saved state."""

    def __init__(self, saved: SavedSession, session_id: str, isolation: str, ttl: float, report: Report) -> None:
        self.saved = saved
        self.last_used = time.time()
        self.damage: StateError | None = None
        """This is why the manifest cannot be read. Until it is set aside, nothing here is written."""
        self.writing = asyncio.Lock()
        self._session_id = session_id
        self._isolation = isolation
        self._ttl = ttl
        self._report = report
        self._unsaved = saved.unsaved()
        self._used = set(self._unsaved.languages if self._unsaved else ())
        """These languages have had state since everything was last saved."""

    @classmethod
    def open(cls, store: Store, session_id: str, isolation: str, ttl: float, report: Report) -> "Archive":
        """Blocks. Takes the session for this process, and reports what became of it since it was last open."""
        archive = cls(store.claim(session_id), session_id, isolation, ttl, report)
        try:
            manifest = archive.saved.read_manifest()
        except StateError as error:
            manifest, archive.damage = None, error
        if manifest and time.time() > manifest.expires:
            store.expire(archive.saved)
            return cls.open(store, session_id, isolation, ttl, report)
        try:
            archive.saved.admit(isolation)
        except StateError:
            archive.saved.abandon()
            raise
        if store.take_expiry(session_id) and archive.saved.is_new:
            report.lost("The session had expired, and has started afresh.")
        remove_tree(archive.saved.folder / "history")  # A killed host's copies for undo.
        if manifest:
            archive._report_gaps(manifest)
        return archive

    @property
    def execution_count(self) -> int:
        manifest = self.saved.manifest
        return max(self._unsaved.cell if self._unsaved else 0, manifest.execution_count if manifest else 0)

    @property
    def languages(self) -> set[str]:
        """Returns the languages whose variables are saved."""
        return set(self.saved.manifest.parts if self.saved.manifest else ())

    def part(self, language: str) -> Part | None:
        return self.saved.manifest.parts.get(language) if self.saved.manifest else None

    async def load(self, worker: Worker, language: str) -> Part | None:
        part = self.part(language)
        if part is None:
            return None
        async with self.writing, transfer.payload(worker.kernel) as payload:
            part = self.part(language) or part  # An autosave may just have replaced it.
            # Other languages' workers may change the file that they load.
            is_linked = language == PYTHON and payload.link(self.saved.folder / part.file)
            await offload(self.saved.check, part, None if is_linked else payload.create)
            answer = await worker.load(payload, part.memory)
            if answer.reply.incomplete:  # The next save would replace the only copy of what failed to load.
                await offload(self.saved.keep_copy)
        if answer.failure:
            raise KernelStartError(f"The kernel {answer.failure} while it loaded the saved session, which is intact")
        if problem := fault(answer):
            await worker.replace(None)  # It may hold a part of the state.
            raise StateError(f"The saved session in {self.saved.folder} cannot be loaded: {problem}. {RECOVERY_ADVICE}")
        self._report.add(*describe_unsaved(answer.reply))
        if part.changes_on_load:
            self._report.add(*await worker.reseed(seeded_too=part.reseed))
        return part

    def note_unsaved(self, cell: int, languages: Collection[str]) -> None:
        self._used.update(languages)
        self.saved.note_unsaved(cell, self._used)

    async def add_part(
        self, content: Iterable[bytes], language: str, cell: int, seeds: Digests, memory: int | None
    ) -> None:
        def add() -> None:
            try:
                part = self.saved.add_file(content, language, cell=cell, seeds=dict(seeds), memory=memory)
            except WorkspaceError as error:
                raise StateError(f"The session could not be saved: {error}") from error
            assert self.saved.manifest
            count = max(cell, self.saved.manifest.execution_count)
            self._commit(parts=self.saved.manifest.parts | {language: part}, execution_count=count)

        await offload(add)

    async def link_part(self, folder: Path, language: str, part: Part) -> None:
        """Adds a language's variables that are saved in another folder."""
        assert self.saved.manifest
        linked = await offload(self.saved.link_file, folder, part)
        await offload(self._commit, parts=self.saved.manifest.parts | {language: linked})

    async def link_parts(self, folder: Path, parts: Mapping[str, Part], execution_count: int) -> None:
        """Replaces all the saved variables with those that are saved in another folder."""

        def link() -> None:
            linked = {language: self.saved.link_file(folder, part) for language, part in parts.items()}
            self._commit(parts=linked, languages=[], execution_count=execution_count)

        await offload(link)
        self._note_all_saved()

    async def begin(self, directory: Path | None) -> None:
        if self.damage:
            return
        if not self._unsaved:
            self.saved.note_all_saved()  # Takes the room for later notes.
        try:
            await offload(self._commit, working_directory=directory and str(directory), languages=[])
        except StateError:
            if self.saved.manifest is None:  # One that was saved before can still be read from a full disk.
                raise

    async def finish(self, execution_count: int, languages: Collection[str]) -> None:
        """Records that everything has been saved."""
        if self.saved.manifest:
            await offload(self._commit, execution_count=execution_count, languages=sorted(languages))
            self._note_all_saved()

    async def start_afresh(self, directory: Path | None, execution_count: int, notice: str, *, keep_old: bool) -> None:
        """Drops the saved variables, or with `keep_old` sets them aside. `notice` is saved for the next result."""
        manifest = self._next_manifest(
            working_directory=directory and str(directory),
            execution_count=execution_count,
            parts={},
            languages=[],
            notices=[*self._report.notices, notice],
        )
        await offload(self.saved.set_aside_for if keep_old else self.saved.commit, manifest)
        self.damage = None
        self._note_all_saved()

    def _note_all_saved(self) -> None:
        self._used.clear()
        self.saved.note_all_saved()

    def _commit(self, **changes: object) -> None:
        self.saved.commit(self._next_manifest(**changes))

    def _next_manifest(self, **changes: object) -> Manifest:
        fields = dict(self.saved.manifest or {"session_id": self._session_id, "working_directory": None})
        times = {"last_used": self.last_used, "expires": min(self.last_used + self._ttl, LAST_TIME)}
        # A state is never on disk without the account of what it lacks.
        untold = {"notices": self._report.notices, "lost": self._report.state == "lost"}
        own = {"isolation": self._isolation, "format": FORMAT}
        return Manifest.model_validate(fields | times | untold | own | changes)

    def _report_gaps(self, manifest: Manifest) -> None:
        report = self._report
        (report.lost if manifest.lost else report.add)(*manifest.notices)
        if dropped := sorted(set(manifest.languages) - manifest.parts.keys()):
            report.add(f"The session was hibernated, which did not keep the state of {', '.join(dropped)}.")
        if self._unsaved is None:
            return
        cause, last_cell = "The session was not saved when it was last closed.", self._unsaved.cell
        for language, part in sorted(manifest.parts.items()):
            later = f", out of {last_cell} that had run; the workspace is as the last of them left it"
            report.add(
                f"{cause} Its {language} variables came back as they were after cell {part.cell}"
                f"{later * (last_cell > part.cell)}."
            )
        if gone := sorted(self._used - manifest.parts.keys()):
            report.lost(f"{cause} The state of {', '.join(gone)} is gone; its files are still there.")
