"""A session whose folder is a cache of what a bucket holds. Each file of chunks is one object there."""

import contextlib
import json
import secrets
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernelexec.background import offload
from kernelexec.errors import StateError
from kernelexec.models import CheckpointInfo
from kernelexec.state.bucket.objects import TRANSFER_SECONDS, side_by_side
from kernelexec.state.bucket.records import Claim, ObjectName, Record
from kernelexec.state.chunks import digests_of
from kernelexec.state.manifest import Manifest
from kernelexec.state.states import CheckedContent, State
from kernelexec.state.stored import StoredCheckpoint, StoredSession
from kernelexec.state.writing import explained
from kernelexec.workspace import remove_tree


class Index(BaseModel):
    """One upload of a session."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    manifest: Manifest
    """This has no parts, since the state has them."""
    state: CheckedContent
    checkpoints: list[tuple[CheckpointInfo, CheckedContent]]
    options: str | None
    objects: dict[Annotated[str, Field(pattern=r"^(pack-)?[0-9a-f]+$")], ObjectName]
    """This has the object of each file of chunks."""


@dataclass(frozen=True)
class Upload:
    """A session at one moment, with all that another host needs of it."""

    state: State
    manifest: Manifest
    checkpoints: list[StoredCheckpoint]
    options: str | None
    """This is the content of the session's file of options."""


class BucketSession(StoredSession):
    """Nothing here is synced to the disk, since the bucket has the copy that lasts."""

    is_durable = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.claim: Claim
        """A fork has this only once it is whole."""
        self.latest: State | None = None
        """This state was downloaded or captured last. Its chunks stay, so that the next reads only changed files."""
        self._outbox = folder / "outbox"
        self._objects: dict[str, str] = {}
        """This has the object of each file that the bucket is known to hold."""
        self._elsewhere: dict[str, str] = {}
        """Another session's objects hold these files, so the store can copy them."""
        self._unused: set[str] | None = None
        """The bucket may hold these paths to no purpose. It is None until those of earlier owners are known."""

    def copy_from(self, parent: "BucketSession") -> None:
        self._elsewhere = {file: parent.claim.path(name) for file, name in parent._objects.items()}

    def set_aside(self, name: str) -> None:
        """Keeps the current variables as a checkpoint, since no person can reach this folder."""
        if self.manifest and self.latest:
            state = replace(self.latest, parts=self.manifest.parts)
            info = CheckpointInfo(
                name=name,
                parent=None,
                execution_count=state.execution_count,
                created=datetime.now(UTC),
                size=state.size,
                notices=[],
            )
            with explained("The saved state could not be set aside"), self.chunks.in_use():
                self.put_checkpoint(StoredCheckpoint(info, state.write(self.chunks)))

    async def read_index(self) -> Index | None:
        """Returns the last upload, if there has been one."""
        if (name := self.claim.record.index) is None:
            return None
        try:
            return Index.model_validate(json.loads(bytes(await self._get(name))), strict=False)
        except ValueError as error:
            raise self._damage(name, "cannot be read") from error

    async def download(self, index: Index) -> State:
        """Fills the empty folder with an upload's chunks, and makes its variables the current ones."""

        async def download(file: str) -> None:
            async with self.claim.objects.transfers:
                await offload((self.chunks.folder / file).write_bytes, await self._get(index.objects[file]))

        with explained("The session cannot be downloaded"):
            self.chunks.folder.mkdir()
            await side_by_side(download, index.objects)
            await offload(self.chunks.read_index)
        self._objects = dict(index.objects)
        self.latest = await offload(State.read, self.chunks, index.state)
        self.manifest = index.manifest.model_copy(update={"parts": self.latest.parts})
        self._checkpoints = {info.name: StoredCheckpoint(info, state) for info, state in index.checkpoints}
        self._in_checkpoints = None
        return self.latest

    def pack(self, upload: Upload) -> tuple[Index, set[str]]:
        """Blocks. Returns an upload's index, which has no objects yet, and its files. Their chunks have to be in use.

        The files that the bucket lacks get a link in the outbox, so that no sweep has to wait for the network.
        """
        with explained("The session could not be saved"):
            document = upload.state.write(self.chunks)
            earlier = self.chunks.digests_in_documents(each.state for each in upload.checkpoints)
            # A checkpoint that has lost a chunk says so when it is restored, and must not keep the rest from going.
            digests = upload.state.digests() | digests_of([document]) | self.chunks.among(earlier)
            remove_tree(self._outbox)
            self._outbox.mkdir()
            files = self.chunks.link_files(digests, self._outbox, but=self._objects)
        self.latest = upload.state
        index = Index(
            manifest=upload.manifest.model_copy(update={"parts": {}}),
            state=document,
            checkpoints=[(each.info, each.state) for each in upload.checkpoints],
            options=upload.options,
            objects={},
        )
        return index, files

    async def send(self, index: Index, files: set[str], status: Literal["open", "saved", "abandoned"]) -> None:
        """Makes what `pack` has returned the session's state in the bucket, in one step. One runs at a time."""
        claim, objects = self.claim, self.claim.objects
        await claim.confirm()  # Or a host that has been replaced would send everything first.
        # The write that follows shows that no later owner has made any of these.
        if self._unused is None:
            self._unused = {each["path"] for each in await objects.below(claim.path())}
        unused = self._unused

        def new_object() -> str:
            # A name is never used again, so a host that deletes too late cannot hit its successor's object.
            unused.add(claim.path(name := secrets.token_hex(16)))
            return name

        async def send_file(file: str) -> None:
            async with objects.transfers:
                name, source = new_object(), self._elsewhere.pop(file, None)
                if not (source and await objects.copy(source, claim.path(name))):
                    with explained("The session could not be saved"):
                        content = await offload((self._outbox / file).read_bytes)
                    await objects.put(claim.path(name), content, TRANSFER_SECONDS)
                self._objects[file] = name

        await side_by_side(send_file, files - self._objects.keys())
        index = index.model_copy(update={"objects": {file: self._objects[file] for file in files}})
        await objects.put(claim.path(name := new_object()), await offload(_encode, index), TRANSFER_SECONDS)
        summary = {
            key: getattr(index.manifest, key) for key in ("session_id", "execution_count", "last_used", "expires")
        }
        await claim.write(Record(status=status, index=name, **summary))
        self._objects = dict(index.objects)
        needed = set(map(claim.path, [name, *self._objects.values()]))
        with contextlib.suppress(StateError):  # The next upload tries again.
            await objects.remove(unused - needed)
            unused &= needed
        await offload(remove_tree, self._outbox)

    async def _get(self, name: str) -> memoryview:
        if found := await self.claim.objects.get(self.claim.path(name), TRANSFER_SECONDS):
            return memoryview(found[0])
        raise self._damage(name, "is missing")

    def _damage(self, name: str, problem: str) -> StateError:
        place = f"{self.claim.objects.url}/{self.claim.path(name)}"
        return StateError(f"The saved session is damaged: {place} {problem}. Delete the session to use its id again.")

    def _find_wanted(self) -> set[str]:
        return super()._find_wanted() | (self.latest.digests() if self.latest else set())


def _encode(index: Index) -> bytes:
    return json.dumps(index.model_dump(), default=str).encode()  # Pydantic's own JSON refuses a lone surrogate.
