"""A session in a `state_dir`, which outlasts its process. docs/formats.md describes the format."""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from kernelexec import background
from kernelexec.errors import SessionInUseError, StateError
from kernelexec.models import CheckpointInfo
from kernelexec.state.chunks import Chunks, Content, DamageError, digests_of, share_file
from kernelexec.state.manifest import FILE_NAME, Manifest
from kernelexec.state.restoration import STAGING
from kernelexec.state.states import CheckedContent, State
from kernelexec.state.stored import StoredCheckpoint, StoredSession
from kernelexec.state.writing import drafted, explained, write_file
from kernelexec.workspace import remove_tree

UNISOLATED = "none"
_SHARING_ADVICE = (
    "To share sessions among processes, such as web workers, run `kernelexec serve` and give each a "
    "RemoteCodeExecutor: see docs/deploying.md."
)
_LOCK = "lock"
_NOTE_BYTES = 512
# Another process holds a lock for a moment when it checks whether a session has expired.
_LOCK_PATIENCE_SECONDS = 0.25
# Apart from the manifest, so that it still holds when that is damaged or has been set aside.
_SANDBOX_MARK = "written-by-a-sandbox"


class UnsavedNote(NamedTuple):
    """How far a session had got when its owner ended without saving it."""

    cell: int
    languages: list[str]
    """These languages had changed since they were last saved."""


class SavedSession(StoredSession):
    """A stored session whose records are files, each of which is synced after the chunks that it names."""

    is_durable = True

    def __init__(self, folder: Path, name: str) -> None:
        """Takes the folder, creating it if needed, until `close`."""
        super().__init__(folder)
        self._checkpoints = self._in_checkpoints = None
        with explained(f"Session {name!r} cannot be opened"):
            self._lock = _take_lock(folder, name)
            self.is_new = os.listdir(folder) == [_LOCK]
        background.close_in_forks(self._lock)

    def admit(self, isolation: str) -> None:
        require_admissible(isolation, was_sandboxed=(self.folder / _SANDBOX_MARK).exists())
        if isolation != UNISOLATED:
            with explained("The session cannot be saved"):
                (self.folder / _SANDBOX_MARK).touch()

    def read_manifest(self) -> Manifest | None:
        self.manifest = Manifest.read(self.folder)
        return self.manifest

    def move(self, folder: Path) -> None:
        self.folder = self.folder.rename(folder)
        self.chunks.folder = folder / self.chunks.folder.name

    def unsaved(self) -> UnsavedNote | None:
        """Returns how far the last owner had got, or None if it saved everything."""
        words = os.pread(self._lock.fileno(), _NOTE_BYTES, 0).decode("ascii", errors="replace").split()
        return UnsavedNote(int(words[0]), words[1:]) if words and words[0].isdigit() else None

    def note_unsaved(self, cell: int | None, languages: set[str]) -> None:
        note = "" if cell is None else " ".join([str(cell), *sorted(languages)])
        # Always in place and at full length, so that a note needs no room on a full disk.
        with contextlib.suppress(OSError):
            os.pwrite(self._lock.fileno(), note.encode().ljust(_NOTE_BYTES), 0)

    def checkpoints(self) -> dict[str, StoredCheckpoint]:
        if self._checkpoints is None:
            found = sorted(
                map(_read_checkpoint, self.folder.glob("checkpoints/*.json")), key=lambda it: it.info.created
            )
            self._checkpoints = {each.info.name: each for each in found}
        return self._checkpoints

    def remove_checkpoint(self, name: str) -> None:
        with explained("The checkpoint could not be dropped"):
            self._checkpoint_path(name).unlink(missing_ok=True)
        super().remove_checkpoint(name)

    def commit(self, manifest: Manifest) -> None:
        with explained("The session could not be saved"):
            self.chunks.sync(digests_of(part.content for part in manifest.parts.values()))
            with drafted(self.folder / FILE_NAME, sync=True) as file:
                file.write(manifest.to_bytes())
        super().commit(manifest)

    def begin_restore(self, manifest: Manifest, state: State) -> None:
        promise = self.folder / f"restoring-{secrets.token_hex(8)}"
        try:
            with explained("The session could not be saved"):
                document = state.write(self.chunks)
                self.chunks.sync(state.digests() | digests_of([document]))
            write_file(promise, json.dumps(document).encode(), sync=True)
            self.commit(manifest.model_copy(update={"restoring": promise.name}))
        except StateError:
            promise.unlink(missing_ok=True)
            raise

    def unfinished_restore(self) -> Content | None:
        """Returns the state whose files a killed host was restoring, if any."""
        path = self.manifest and self.manifest.restoring and self.folder / self.manifest.restoring
        if not (path and path.exists()):
            return None
        try:
            return TypeAdapter(CheckedContent).validate_json(path.read_bytes())
        except (OSError, ValueError) as error:
            raise DamageError(f"The saved session is damaged: {path} cannot be read.") from error

    def end_restore(self) -> None:
        for promise in self.folder.glob("restoring-*"):
            promise.unlink()

    def set_aside(self, name: str) -> None:
        aside = self.folder / name
        with explained("The saved state could not be set aside"):
            remove_tree(aside)
            aside.mkdir()
            try:
                for path in (*self.folder.glob("*.state"), *self.folder.glob(FILE_NAME)):
                    share_file(path, aside / path.name)
                with contextlib.suppress(DamageError):
                    if self.manifest:
                        return Chunks(aside / "chunks").take(self.chunks, self._in_manifest())
                remove_tree(aside / "chunks")
                if self.chunks.folder.exists():  # After damage, any of them may help.
                    shutil.copytree(self.chunks.folder, aside / "chunks", copy_function=share_file)
            except BaseException:
                remove_tree(aside)
                raise

    def remove_leftovers(self) -> None:
        """Removes what a killed host had begun to write, and chunks that only it had a use for."""
        self.end_restore()
        for pattern in ("*.draft", "checkpoints/*.draft", "chunks/*.draft", f"{STAGING}*"):
            for path in list(self.folder.glob(pattern)):
                remove_tree(path)
        self.sweep()

    def close(self) -> None:
        super().close()
        self._lock.close()

    def abandon(self) -> None:
        """Lets go of a session that could not be opened. Its folder stays only if it was there before."""
        if self.is_new:
            self.delete()
        self.close()

    def delete(self) -> None:
        # Renamed first, so that a kill cannot leave half a session under its name.
        doomed = self.folder.with_name(f"deleted-{secrets.token_hex(8)}")
        try:
            with explained("The session could not be deleted"), contextlib.suppress(FileNotFoundError):
                self.folder.rename(doomed)
                (doomed / _LOCK).unlink()
        finally:
            self.close()
        remove_tree(doomed)

    def _write_checkpoint(self, checkpoint: StoredCheckpoint, digests: set[str]) -> None:
        path = self._checkpoint_path(checkpoint.info.name)
        with explained("The checkpoint could not be saved"):
            self.chunks.sync(digests)
            path.parent.mkdir(exist_ok=True)
        record = {"info": checkpoint.info.model_dump(), "state": checkpoint.state}
        write_file(path, json.dumps(record, default=str).encode(), sync=True)

    def _checkpoint_path(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{file_name(name)}.json"

    def _find_wanted(self) -> set[str]:
        is_whole = self.manifest and all(self.chunks.has(part.content) for part in self.manifest.parts.values())
        if not is_whole or self.unfinished_restore():
            raise StateError("There is no telling which chunks the session needs")
        return super()._find_wanted()


def require_admissible(isolation: str, *, was_sandboxed: bool) -> None:
    """Refuses to let unisolated code near what a sandbox wrote: loading it would run it."""
    if was_sandboxed and isolation == UNISOLATED:
        raise StateError(
            "This session was saved by a sandboxed executor, and an unsandboxed one will not load it. "
            "Open it in a sandbox, or delete it."
        )


def file_name(text: str) -> str:
    """Returns a name that any file system takes, for a name that a user has chosen."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _read_checkpoint(path: Path) -> StoredCheckpoint:
    try:
        record = json.loads(path.read_bytes())
        state = TypeAdapter(CheckedContent).validate_python(record["state"])
        return StoredCheckpoint(CheckpointInfo.model_validate(record["info"], strict=False), state)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StateError(f"The checkpoint in {path} is damaged. Delete that file to use the others.") from error


def _take_lock(folder: Path, name: str) -> io.FileIO:
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while True:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        try:
            lock = open(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()  # Its last owner deleted the session meanwhile.
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise
        except BlockingIOError:
            lock.close()
            if time.monotonic() > deadline:
                raise SessionInUseError(
                    f"Session {name!r} is in use by another process or executor. {_SHARING_ADVICE}"
                ) from None
            time.sleep(0.01)
