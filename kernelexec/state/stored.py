"""One session's part of the store: its chunks, its current variables and its checkpoints."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernelexec.errors import StateError
from kernelexec.models import CheckpointInfo
from kernelexec.state.chunks import DIGEST, Chunks, Content, digests_of
from kernelexec.state.files import JOURNAL, FileHistory
from kernelexec.state.manifest import Manifest
from kernelexec.state.states import State
from kernelexec.state.steps import Step
from kernelexec.workspace import remove_tree

# A sweep looks at every chunk, so it waits until there may be this much to free.
_WORTH_SWEEPING_BYTES = 4 * 2**20
_BYTES_OF_ANY_STEP = 2**16
KEPT = f"{JOURNAL}/kept.txt"


@dataclass(frozen=True)
class StoredCheckpoint:
    info: CheckpointInfo
    state: Content
    """This is the document of its `State`."""


class StoredSession:
    """A session that is kept for as long as this process wants it, so only its chunks are on disk."""

    is_durable = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.chunks = Chunks(folder / "chunks")
        self.files = FileHistory(self.chunks)
        self.manifest: Manifest | None = None
        self.held: set[str] = set()
        """An undo may need these chunks of variables."""
        self._checkpoints: dict[str, StoredCheckpoint] | None = {}
        self._in_checkpoints: set[str] | None = set()
        self._released_bytes = 0

    def checkpoints(self) -> dict[str, StoredCheckpoint]:
        """Returns the checkpoints by name, oldest first."""
        assert self._checkpoints is not None
        return self._checkpoints

    def put_checkpoint(self, checkpoint: StoredCheckpoint) -> None:
        """Adds a checkpoint, or replaces the one that has its name."""
        named = self.chunks.digests_in_documents([checkpoint.state])
        self._write_checkpoint(checkpoint, named)
        self._checkpoints = self.checkpoints() | {checkpoint.info.name: checkpoint}
        if self._in_checkpoints is not None:
            self._in_checkpoints |= named

    def remove_checkpoint(self, name: str) -> None:
        self._checkpoints = {other: each for other, each in self.checkpoints().items() if other != name}
        self._in_checkpoints = None

    def commit(self, manifest: Manifest) -> None:
        """Replaces the current state in one step. After a failure or a kill, the earlier one is still whole."""
        self.manifest = manifest

    def begin_restore(self, manifest: Manifest, state: State) -> None:
        """Commits a manifest, together with the promise to make the files those of a state."""
        self.commit(manifest)

    def end_restore(self) -> None:
        """Notes that the promise has been kept. This needs no room on the disk."""

    def set_aside(self, name: str) -> None:
        """Keeps the current variables in a folder where a person can find them."""

    def note_unsaved(self, cell: int | None, languages: set[str]) -> None:
        """Leaves word for the next owner, in case this process is killed. With no cell, everything has been saved."""

    def keep(self, contents: Iterable[Content]) -> None:
        """Keeps chunks for the session's lineage. The list is among its files, so each state has its own."""
        if new := sorted({piece for content in contents for piece in content if piece[0]}.difference(self.kept())):
            if self.is_durable:
                self.chunks.sync(name for name, _ in new)
            with (self.folder / KEPT).open("a") as file:
                file.writelines(f"\n{name} {size}" for name, size in new)

    def forget_kept(self) -> None:
        (self.folder / KEPT).unlink(missing_ok=True)

    def kept(self) -> Content:
        try:
            pieces = re.findall(rf"({DIGEST}) (\d+)", (self.folder / KEPT).read_text(errors="replace"))
        except FileNotFoundError:
            return ()
        return tuple((name, int(size)) for name, size in pieces if self.chunks.has(((name, 0),)))

    def release(self, step: Step) -> None:
        """Gives up the chance to undo a step."""
        self._released_bytes += self.files.release(step) + _BYTES_OF_ANY_STEP
        if self._released_bytes >= _WORTH_SWEEPING_BYTES:
            self.sweep()

    def sweep(self) -> None:
        """Removes each chunk that no state uses. If a state cannot be read, it may need any, and all stay."""
        with contextlib.suppress(StateError, OSError):
            if self.chunks.sweep(self._find_wanted):
                self._released_bytes = 0

    def close(self) -> None:
        """Lets go of the session."""
        self.files.monitor.close()

    def delete(self) -> None:
        self.close()
        remove_tree(self.folder)

    def _write_checkpoint(self, checkpoint: StoredCheckpoint, digests: set[str]) -> None:
        """Does nothing, since no other process will look for it."""

    def _find_wanted(self) -> set[str]:
        if self._in_checkpoints is None:
            self._in_checkpoints = self.chunks.digests_in_documents(each.state for each in self.checkpoints().values())
        return self._in_checkpoints | self._in_manifest() | self.files.digests() | self.held | digests_of([self.kept()])

    def _in_manifest(self) -> set[str]:
        return digests_of(part.content for part in self.manifest.parts.values()) if self.manifest else set()
