"""The `state_dir`, which has a folder for each saved session."""

import contextlib
import secrets
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from kernelexec.errors import SessionExistsError, StateError
from kernelexec.models import SessionInfo
from kernelexec.state.manifest import Manifest
from kernelexec.state.saved import SavedSession, file_name
from kernelexec.workspace import remove_tree

REMEMBERED_EXPIRY_SECONDS = 90 * 24 * 3600


class Summary(Protocol):
    @property
    def session_id(self) -> str: ...
    @property
    def execution_count(self) -> int: ...
    @property
    def last_used(self) -> float: ...
    @property
    def expires(self) -> float: ...


def list_saved(sessions: Iterable[Summary]) -> list[SessionInfo]:
    """Describes those of the sessions that have not expired."""
    return [
        SessionInfo(
            session_id=each.session_id,
            status="saved",
            execution_count=each.execution_count,
            last_used=datetime.fromtimestamp(each.last_used, UTC),
        )
        for each in sessions
        if each.expires > time.time()
    ]


class Store:
    """Finds, lists and expires the sessions in one `state_dir`."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir.resolve()
        self._sessions = self.path / "sessions"
        self._expired = self.path / "expired"

    def create(self) -> None:
        try:
            self._sessions.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StateError(f"The state_dir {self.path} cannot be used: {error.strerror}") from error

    def has(self, session_id: str) -> bool:
        return self.folder(session_id).exists()

    def claim(self, session_id: str) -> SavedSession:
        return SavedSession(self.folder(session_id), session_id)

    def draft_folder(self) -> Path:
        """Returns a place in which to build a session that nobody else sees until `publish`."""
        return self._sessions / f"draft-{secrets.token_hex(8)}"

    def publish(self, draft: SavedSession, session_id: str) -> None:
        """Gives a draft its id in one step."""
        try:
            draft.move(self.folder(session_id))
        except OSError as error:
            if self.has(session_id):  # Another process has just made it.
                raise SessionExistsError(f"There is already a session {session_id!r}") from None
            raise StateError(f"The session could not be saved: {error}") from error
        self.take_expiry(session_id)

    def delete(self, session_id: str) -> bool:
        self.take_expiry(session_id)
        exists = self.has(session_id)
        if exists:
            self.claim(session_id).delete()
        return exists

    def expire(self, saved: SavedSession) -> None:
        """Deletes a session, and leaves word for whoever asks for it next."""
        with contextlib.suppress(OSError):
            self._expired.mkdir(mode=0o700, exist_ok=True)
            (self._expired / saved.folder.name).touch()
        saved.delete()

    def take_expiry(self, session_id: str) -> bool:
        """Tells whether the last session with this id expired. The answer is given once."""
        try:
            (self._expired / self.folder(session_id).name).unlink()
        except OSError:
            return False
        return True

    def survey(self) -> dict[Path, Manifest | StateError]:
        """Returns each session's folder, with its manifest or the reason why that cannot be read."""
        found: dict[Path, Manifest | StateError] = {}
        for folder in sorted(self._sessions.glob("?" * 64)):
            try:
                if manifest := Manifest.read(folder):
                    found[folder] = manifest
            except StateError as error:
                found[folder] = error
        return found

    def sessions(self) -> list[SessionInfo]:
        """Lists the saved sessions that can be read and have not expired."""
        return list_saved(each for each in self.survey().values() if isinstance(each, Manifest))

    def remove_expired(self) -> None:
        """Leaves sessions that are in use, and those that cannot be read."""
        for folder, manifest in self.survey().items():
            if isinstance(manifest, Manifest) and manifest.expires < time.time():
                with contextlib.suppress(StateError), contextlib.closing(SavedSession(folder, folder.name)) as saved:
                    # Read again, as someone may have used it before the lock was ours.
                    if (latest := saved.read_manifest()) and latest.expires < time.time():
                        self.expire(saved)
                    elif saved.is_new:
                        saved.delete()
        for draft in self._sessions.glob("draft-*"):
            with contextlib.suppress(StateError):  # Its host is still building it.
                SavedSession(draft, draft.name).delete()
        for remains in self._sessions.glob("deleted-*"):
            remove_tree(remains)
        for note in self._expired.glob("*"):
            with contextlib.suppress(OSError):
                if note.stat().st_mtime < time.time() - REMEMBERED_EXPIRY_SECONDS:
                    note.unlink()

    def folder(self, session_id: str) -> Path:
        return self._sessions / file_name(session_id)
