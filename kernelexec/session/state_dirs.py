"""The two kinds of `state_dir`, a folder and a bucket, as a pool uses them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from kernelexec.backends.report import Report
from kernelexec.background import offload
from kernelexec.errors import StateError
from kernelexec.models import SessionInfo
from kernelexec.models.notices import Notice, of_kind
from kernelexec.options import Options
from kernelexec.platforms.folders import Scratch
from kernelexec.session.archive import EXPIRED, Archive
from kernelexec.session.files import fill_folder
from kernelexec.state.bucket import Bucket, BucketSession
from kernelexec.state.saved import UNISOLATED, SavedSession, require_admissible
from kernelexec.state.states import State
from kernelexec.state.store import Store
from kernelexec.state.stored import StoredSession
from kernelexec.state.writing import explained


class StateDir(ABC):
    """Where sessions outlast this process. `isolation` is that of the kernels which will load them."""

    def __init__(self, isolation: str, ttl: float) -> None:
        self._isolation = isolation
        self._ttl = ttl

    @abstractmethod
    async def has(self, session_id: str) -> bool: ...

    @abstractmethod
    async def sessions(self) -> list[SessionInfo]: ...

    @abstractmethod
    async def open(self, session_id: str, report: Report) -> Archive:
        """Takes a session for this process, or makes it, and reports what became of it since it was last open."""

    @abstractmethod
    async def draft(self, session_id: str) -> StoredSession:
        """Returns a place in which to build a fork that nobody else sees until `publish`."""

    @abstractmethod
    async def publish(self, draft: StoredSession, session_id: str, parent: StoredSession | None) -> None:
        """Gives a draft its id in one step, or raises `SessionExistsError`."""

    @abstractmethod
    async def abandon(self, stored: StoredSession) -> None:
        """Leaves a session that could not be opened as it was found."""

    @abstractmethod
    async def delete(self, session_id: str) -> bool:
        """Deletes a session that this process does not have open. Returns whether there was one."""

    @abstractmethod
    async def sweep(self) -> None:
        """Removes expired sessions, and what killed hosts have left."""

    async def check(self) -> None:  # noqa: B027
        """Raises if no session could be opened."""

    async def close(self) -> None:  # noqa: B027
        """Comes after every session has been closed."""


def open_state_dir(
    options: Options, isolation: str, scratch: Scratch, on_wanted: Callable[[str], None]
) -> StateDir | None:
    """`on_wanted` gets the id of each open session that another host asks for."""
    if isinstance(options.state_dir, str):
        return BucketDir(Bucket(options.state_dir, on_wanted), scratch, isolation, options.ttl)
    return FolderDir(options.state_dir, isolation, options.ttl) if options.state_dir else None


class FolderDir(StateDir):
    def __init__(self, path: Path, isolation: str, ttl: float) -> None:
        super().__init__(isolation, ttl)
        self._store = Store(path)
        self._store.create()

    async def has(self, session_id: str) -> bool:
        return self._store.has(session_id)

    async def sessions(self) -> list[SessionInfo]:
        return await offload(self._store.sessions)

    async def open(self, session_id: str, report: Report) -> Archive:
        return await offload(Archive.open, self._store, session_id, self._isolation, self._ttl, report)

    async def draft(self, session_id: str) -> StoredSession:
        return await offload(SavedSession, self._store.draft_folder(), session_id)

    async def publish(self, draft: StoredSession, session_id: str, parent: StoredSession | None) -> None:
        assert isinstance(draft, SavedSession)
        draft.admit(self._isolation)
        await offload(self._store.publish, draft, session_id)

    async def abandon(self, stored: StoredSession) -> None:
        assert isinstance(stored, SavedSession)
        await offload(stored.abandon)

    async def delete(self, session_id: str) -> bool:
        return await offload(self._store.delete, session_id)

    async def sweep(self) -> None:
        await offload(self._store.remove_expired)


class BucketDir(StateDir):
    """An open session works in a temporary folder, and its `Uploader` keeps the bucket up to date."""

    def __init__(self, bucket: Bucket, scratch: Scratch, isolation: str, ttl: float) -> None:
        super().__init__(isolation, ttl)
        self._bucket = bucket
        self._scratch = scratch

    async def has(self, session_id: str) -> bool:
        return await self._bucket.has(session_id)

    async def sessions(self) -> list[SessionInfo]:
        return await self._bucket.sessions()

    async def open(self, session_id: str, report: Report) -> Archive:
        claim = await self._bucket.claim(session_id)
        if claim.earlier.is_session and time.time() > claim.earlier.expires:
            await claim.erase("expired")
            return await self.open(session_id, report)
        try:
            with explained(f"Session {session_id!r} cannot be opened"):
                stored = BucketSession(self._scratch.new_folder("session"))
        except StateError:
            await claim.give_back()
            raise
        stored.claim = claim
        archive = Archive(stored, session_id, self._isolation, self._ttl, report)
        try:
            await self._fill(archive, stored, report)
        except BaseException:
            await self.abandon(stored)
            raise
        return archive

    async def draft(self, session_id: str) -> StoredSession:
        return BucketSession(self._scratch.new_folder("session"))

    async def publish(self, draft: StoredSession, session_id: str, parent: StoredSession | None) -> None:
        assert isinstance(draft, BucketSession)
        draft.claim = await self._bucket.claim_new(session_id)
        if isinstance(parent, BucketSession):
            draft.copy_from(parent)

    async def abandon(self, stored: StoredSession) -> None:
        assert isinstance(stored, BucketSession)
        await stored.claim.give_back()
        await offload(stored.delete)

    async def delete(self, session_id: str) -> bool:
        return await self._bucket.delete(session_id)

    async def sweep(self) -> None:
        self._bucket.sweep_in_background(self._ttl)

    async def check(self) -> None:
        await self._bucket.check()

    async def close(self) -> None:
        await self._bucket.close()

    async def _fill(self, archive: Archive, stored: BucketSession, report: Report) -> None:
        status, state = stored.claim.earlier.status, None
        if index := await stored.read_index():
            require_admissible(self._isolation, was_sandboxed=index.manifest.isolation != UNISOLATED)
            state = await stored.download(index)
            await offload(fill_folder, stored, state, index.options)
            archive.execution_count = state.execution_count
            archive.report_saved_notices()
            report.add(*of_kind("files", state.notices))
        if status == "expired":
            report.lost(EXPIRED)
        elif status in ("open", "abandoned"):
            report.add(_how_far_back(state), is_loss=True)


def _how_far_back(state: State | None) -> Notice:
    """Cells do not wait for the bucket, so nothing there says whether any ran after the last upload."""
    cause = "The session's host was lost"
    if state is None:
        return Notice("not_saved", f"{cause} before anything was saved, so the session has started afresh.")
    kept = [f"its {name} variables as they were after cell {part.cell}" for name, part in sorted(state.parts.items())]
    return Notice(
        "not_saved",
        f"{cause}. The session goes on with {', '.join(kept) or 'no variables'}, and with its files as they were "
        f"after cell {state.execution_count}. Anything later is gone, including uploads.",
    )
