"""A session's saved state: opening it, loading it into workers, and replacing it."""

import asyncio
import time
from collections.abc import Collection
from pathlib import Path

from kernelexec.backend.seeds import Digests
from kernelexec.background import offload
from kernelexec.client import transfer
from kernelexec.client.transfer import Parcel
from kernelexec.client.worker import Worker, describe_unsaved, fault
from kernelexec.engine.report import Report
from kernelexec.errors import StateError, WorkspaceError
from kernelexec.storage import SavedSession, Store
from kernelexec.storage.manifest import LAST_TIME, WAYS_ON, Manifest, Part
from kernelexec.workspace import remove_tree


class Archive:
    def __init__(self, saved: SavedSession, session_id: str, isolation: str, ttl: float, report: Report) -> None:
        self.saved = saved
        self.last_used = time.time()
        self.damage: StateError | None = None
        """Why the manifest cannot be read. Until it is set aside, nothing here is written."""
        self.writing = asyncio.Lock()
        self._session_id = session_id
        self._isolation = isolation
        self._ttl = ttl
        self._report = report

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
        return max(self.saved.last_unsaved_cell() or 0, manifest.execution_count if manifest else 0)

    @property
    def languages(self) -> set[str]:
        """Those whose variables are saved."""
        return set(self.saved.manifest.parts if self.saved.manifest else ())

    def part(self, language: str) -> Part | None:
        return self.saved.manifest.parts.get(language) if self.saved.manifest else None

    async def load(self, worker: Worker, language: str) -> Part | None:
        part = self.part(language)
        if part is None:
            return None
        async with self.writing, transfer.parcel(worker.kernel) as parcel:
            part = self.part(language) or part  # A checkpoint may just have replaced it.
            await offload(self._hand_over, part, parcel)
            answer = await worker.request({"type": "load", "path": parcel.path_inside})
        if problem := fault(answer):
            raise StateError(f"The saved session in {self.saved.folder} cannot be loaded: {problem}. {WAYS_ON}")
        self._report.add(*describe_unsaved(answer.reply))
        return part

    async def add_part(self, parcel: Parcel, language: str, cell: int, seeds: Digests) -> None:
        def add() -> None:
            try:
                with parcel.open() as file:
                    part = self.saved.add_file(file, language, cell=cell, seeds=dict(seeds))
            except WorkspaceError as error:
                raise StateError(f"The session could not be saved: {error}") from error
            assert self.saved.manifest
            count = max(cell, self.saved.manifest.execution_count)
            self._commit(parts=self.saved.manifest.parts | {language: part}, execution_count=count)

        await offload(add)

    async def begin(self, directory: Path | None) -> None:
        if self.damage:
            return
        try:
            await offload(self._commit, working_directory=directory and str(directory), notices=[], languages=[])
        except StateError:
            if self.saved.manifest is None:  # One that was saved before can still be read from a full disk.
                raise

    async def finish(self, execution_count: int, languages: Collection[str]) -> None:
        """Everything has been saved."""
        if self.saved.manifest:
            notices = self._report.notices
            await offload(self._commit, execution_count=execution_count, languages=sorted(languages), notices=notices)
            self.saved.note_all_saved()

    async def start_afresh(self, directory: Path | None, *, keep_old: bool) -> None:
        if keep_old:
            await offload(self.saved.set_aside)
        self.damage = None
        await offload(self._commit, working_directory=directory and str(directory), parts={}, languages=[])

    def _commit(self, **changes: object) -> None:
        fields = dict(self.saved.manifest or {"session_id": self._session_id, "working_directory": None})
        times = {"last_used": self.last_used, "expires": min(self.last_used + self._ttl, LAST_TIME)}
        self.saved.commit(Manifest.model_validate({**fields, **times, "isolation": self._isolation, **changes}))

    def _hand_over(self, part: Part, parcel: Parcel) -> None:
        with parcel.create() as file:
            self.saved.copy_out(part, file)

    def _report_gaps(self, manifest: Manifest) -> None:
        self._report.add(*manifest.notices)
        if unsaved := sorted(set(manifest.languages) - manifest.parts.keys()):
            self._report.add(f"The session was put away, which did not keep the state of {', '.join(unsaved)}.")
        last_cell = self.saved.last_unsaved_cell()
        if last_cell is None:
            return
        cause = "The session was not saved when it was last closed."
        if not manifest.parts:
            self._report.lost(
                f"{cause} It had no checkpoint yet, so its variables are gone; its files are still there."
            )
            return
        cell = min(part.cell for part in manifest.parts.values())
        later = f", out of {last_cell} that had run; files are as the last of them left them" * (last_cell > cell)
        self._report.add(f"{cause} Its variables came back as they were after cell {cell}{later}.")
