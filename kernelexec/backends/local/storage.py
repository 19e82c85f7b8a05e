"""One saved session on disk, in plain blocking code. docs/state.md describes the format."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelexec import background
from kernelexec.errors import SessionInUseError, StateError
from kernelexec.workspace import remove_tree

FORMAT = 2
LAST_TIME = 253_402_214_400  # 31 December 9999, the last day that `datetime` has.
FILE_NAME = "session.json"
RECOVERY_ADVICE = (
    "It has been kept, with the workspace. restart() sets it aside and starts afresh; delete removes everything."
)
_SHARING_ADVICE = (
    "To share sessions among processes, such as web workers, run `kernelexec serve` and give each a "
    "RemoteCodeExecutor: see docs/deploying.md."
)
UNISOLATED = "none"

_CHUNK_BYTES = 2**20
_LOCK = "lock"
_NOTE_BYTES = 512
# Another process holds a lock for a moment when it checks whether a session has expired.
_LOCK_PATIENCE_SECONDS = 0.25
# Apart from the manifest, so that it still holds when that is damaged or has been set aside.
_SANDBOX_MARK = "written-by-a-sandbox"


class Part(BaseModel):
    """One language's variables."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    file: Annotated[str, Field(pattern=r"^[\w-]+\.state$")]
    size: int
    crc32: int
    cell: int
    """This is the session's cell count when the variables were as saved."""
    seeds: dict[str, str | None]
    memory: int | None = None
    """The variables took this many bytes while they were live, if that is known. Format 1 lacks it."""
    is_forked: bool = False
    """If true, the random number generators that no cell seeded are seeded anew once the variables have loaded."""
    reseed: bool = False
    """If true, so are those that a cell seeded."""

    @property
    def changes_on_load(self) -> bool:
        return self.is_forked or self.reseed


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    session_id: str
    isolation: str
    working_directory: str | None
    last_used: Annotated[float, Field(ge=0, le=LAST_TIME)]
    expires: Annotated[float, Field(ge=0, le=LAST_TIME)]
    execution_count: int = 0
    parts: dict[str, Part] = Field(default_factory=dict)
    languages: list[str] = Field(default_factory=list)
    """These languages had state, whether or not it could be saved."""
    notices: list[str] = Field(default_factory=list)
    """The next result has yet to give these notices."""
    lost: bool = False
    """This is true if the notices include a lost kernel."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise StateError(
                    f"{path} has format {fields['format']}, from a newer kernelexec; this one reads up to {FORMAT}. "
                    f"Upgrade to open it. {RECOVERY_ADVICE}"
                )
            return cls.model_validate(fields)
        except FileNotFoundError:
            if not any(folder.glob("*.state")):
                return None
            raise StateError(f"The saved session is damaged: {path} is missing. {RECOVERY_ADVICE}") from None
        except (OSError, ValueError, ValidationError, LookupError, TypeError, RecursionError) as error:
            raise StateError(f"The saved session is damaged: {path} cannot be read. {RECOVERY_ADVICE}") from error

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode()


class Unsaved(NamedTuple):
    """How far a session had got when its owner ended without saving it."""

    cell: int
    languages: list[str]


class SavedSession:
    def __init__(self, folder: Path, name: str, *, is_durable: bool = True) -> None:
        """Takes the folder, creating it if needed, until `close`. What is durable is synced to the disk."""
        self.folder = folder
        self._is_durable = is_durable
        self.manifest: Manifest | None = None
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        with _explained(f"Session {name!r} cannot be opened"):
            while True:
                folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    folder.mkdir(mode=0o700)
                try:
                    self._lock = open(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
                    fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(self._lock.fileno()).st_nlink:
                        break
                    self._lock.close()  # Its last owner deleted the session meanwhile.
                except FileNotFoundError:
                    if time.monotonic() > deadline:
                        raise
                except BlockingIOError:
                    self._lock.close()
                    if time.monotonic() > deadline:
                        raise SessionInUseError(
                            f"Session {name!r} is in use by another process or executor. {_SHARING_ADVICE}"
                        ) from None
                    time.sleep(0.01)
            self.is_new = os.listdir(folder) == [_LOCK]
        background.close_in_forks(self._lock)

    def admit(self, isolation: str) -> None:
        """Refuses to let unisolated code near what a sandbox wrote: loading it would run it."""
        if isolation != UNISOLATED:
            with _explained("The session cannot be saved"):
                (self.folder / _SANDBOX_MARK).touch()
        elif (self.folder / _SANDBOX_MARK).exists():
            raise StateError(
                "This session was saved by a sandboxed executor, and an unsandboxed one will not load it. "
                "Open it in a sandbox, or delete it."
            )

    def read_manifest(self) -> Manifest | None:
        self.manifest = Manifest.read(self.folder)
        return self.manifest

    def note_unsaved(self, cell: int, languages: Collection[str]) -> None:
        """Leaves word for the next owner, in case this process is killed before it saves."""
        self._write_note(" ".join([str(cell), *sorted(languages)]))

    def note_all_saved(self) -> None:
        self._write_note("")

    def unsaved(self) -> Unsaved | None:
        """Returns how far the last owner had got, or None if it saved everything."""
        words = os.pread(self._lock.fileno(), _NOTE_BYTES, 0).decode("ascii", errors="replace").split()
        return Unsaved(int(words[0]), words[1:]) if words and words[0].isdigit() else None

    def add_file(self, content: Iterable[bytes], language: str, **details: Any) -> Part:
        """Copies variables in. They count only once a manifest that names them has been committed."""
        path = self.folder / f"{language}-{secrets.token_hex(6)}.state"
        with _explained("The session could not be saved"), _draft(path, self._is_durable) as target:
            size, crc32 = _copy(content, target)
        return Part(file=path.name, size=size, crc32=crc32, **details)

    def link_file(self, folder: Path, part: Part) -> Part:
        """Adds another session's variables as `add_file` does. They share their space, since no such file changes."""
        path = self.folder / f"{part.file.rpartition('-')[0]}-{secrets.token_hex(6)}.state"
        with _explained("The saved variables could not be copied"):
            try:
                os.link(folder / part.file, path)
            except OSError:  # They are on different file systems, or on one without links.
                with (folder / part.file).open("rb") as source, _draft(path, self._is_durable) as target:
                    shutil.copyfileobj(source, target)
        return part.model_copy(update={"file": path.name})

    def commit(self, manifest: Manifest) -> None:
        """Replaces the saved state in one step. After a failure or a kill, the earlier one is still whole."""
        try:
            with _explained("The session could not be saved"):
                with _draft(self.folder / FILE_NAME, self._is_durable) as file:
                    file.write(manifest.to_bytes())
                self.manifest = manifest
                if self._is_durable:
                    _sync_folder(self.folder)
        finally:
            wanted = {part.file for part in self.manifest.parts.values()} if self.manifest else set()
            for path in (*self.folder.glob("*.state"), *self.folder.glob("*.draft")):
                if path.name not in wanted:
                    path.unlink(missing_ok=True)

    def check(self, part: Part, create_copy: Callable[[], BinaryIO] | None) -> None:
        """Raises `StateError` unless a part is as it was written. With `create_copy`, it is copied on the way."""
        path = self.folder / part.file
        if not path.is_file():
            raise StateError(f"The saved session is damaged: {path} is missing. {RECOVERY_ADVICE}")
        problem = f"The saved variables in {path} cannot be handed to the kernel"
        with _explained(problem), path.open("rb") as source, (create_copy or _nowhere)() as target:
            if _copy(iter(lambda: source.read(_CHUNK_BYTES), b""), target) != (part.size, part.crc32):
                raise StateError(f"The saved session is damaged: {path} is not as it was written. {RECOVERY_ADVICE}")

    def set_aside_for(self, manifest: Manifest) -> None:
        """Moves the saved state to a folder of its own, and commits a manifest that has no parts."""
        with _explained("The saved state could not be set aside"):
            with _draft(self.folder / FILE_NAME, self._is_durable) as file:
                file.write(manifest.to_bytes())
                file.flush()  # On a full disk, this fails before anything has moved.
                aside = self.folder / f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
                aside.mkdir()
                for path in (*self.folder.glob("*.state"), *self.folder.glob(FILE_NAME)):
                    path.rename(aside / path.name)
            self.manifest = manifest
            if self._is_durable:
                _sync_folder(self.folder)

    def keep_copy(self) -> None:
        """Keeps the present state in `before-incomplete-load`, in place of any that was kept there before."""
        copy = self.folder / "before-incomplete-load"
        with _explained("The saved state could not be set aside"):
            remove_tree(copy)
            copy.mkdir()
            for path in (*self.folder.glob("*.state"), *self.folder.glob(FILE_NAME)):
                shutil.copyfile(path, copy / path.name)

    def close(self) -> None:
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
            with _explained("The session could not be deleted"), contextlib.suppress(FileNotFoundError):
                self.folder.rename(doomed)
                (doomed / _LOCK).unlink()
        finally:
            self.close()
        remove_tree(doomed)

    def _write_note(self, note: str) -> None:
        # Always in place and at full length, so that a note needs no room on a full disk.
        with contextlib.suppress(OSError):
            os.pwrite(self._lock.fileno(), note.encode().ljust(_NOTE_BYTES), 0)


def write_file(path: Path, content: bytes, *, sync: bool) -> None:
    """Replaces a file in one step, or raises `StateError`."""
    with _explained(f"{path} could not be written"), _draft(path, sync) as file:
        file.write(content)


@contextlib.contextmanager
def _draft(path: Path, sync: bool) -> Iterator[BinaryIO]:
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(f"{problem}: {error}") from error


def _nowhere() -> BinaryIO:
    return open(os.devnull, "wb")


def _copy(content: Iterable[bytes], target: BinaryIO) -> tuple[int, int]:
    size, crc32 = 0, 0
    for chunk in content:
        size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
        target.write(chunk)
    return size, crc32


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
