"""Makes forks of a session: as branches that share its memory where that can be done, and else from saved variables."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from kernelexec.backends.report import Report
from kernelexec.background import offload
from kernelexec.descriptors import raise_descriptor_limit
from kernelexec.errors import StateError
from kernelexec.kernel.languages import PYTHON
from kernelexec.models.notices import Notice, of_kind
from kernelexec.platforms.folders import Layout
from kernelexec.session.archive import Archive
from kernelexec.session.factory import SessionFactory
from kernelexec.session.files import describe_shared_memory, fill_folder
from kernelexec.session.history import Snapshot
from kernelexec.session.link import PoolLink
from kernelexec.session.session import LocalSession
from kernelexec.session.settings import read_saved_options
from kernelexec.state.chunks import Chunks, digests_of
from kernelexec.state.files import SHARED, WORKSPACE
from kernelexec.state.states import Part, State
from kernelexec.state.stored import StoredSession
from kernelexec.state.trees import Tree
from kernelexec.state.writing import explained

# Each branch on its way has two more copies of the snapshot, which count as its parent's snapshots.
_AT_ONCE = 2
_DIRECTORY_AS_IT_IS = (
    "This fork has the working directory's files as they were when it was made, not at the checkpoint."
)
_EXPORTED = "source.json"


@dataclass
class ForkSource:
    """What forks are made from. If that is a live session, its turn is held for as long as this is used."""

    state: State
    chunks: Chunks
    options: str | None = None
    """This is the content of the session's file of options."""
    report: Report = field(default_factory=Report)
    """A fork's first result has this to tell."""
    session: LocalSession | None = None
    snapshot: Snapshot | None = None
    """Branches can start from this."""
    is_only_in_memory: bool = False
    """If true, the state lacks the Python variables that the snapshot has, until `save`."""
    is_temporary: bool = False
    """If true, forks are never saved, and do not count towards `max_sessions`."""

    @classmethod
    @contextlib.asynccontextmanager
    async def of(
        cls, session: LocalSession, at: str | None, *, can_branch: bool, is_temporary: bool = False
    ) -> AsyncIterator[Self]:
        """Yields the session at a checkpoint, or with None as it is now."""
        layout, stored, report = session.files.layout, session.runtime.archive.stored, Report()
        can_branch = can_branch and layout.directory is None  # A fork's workspace would have another path.
        try:
            with stored.chunks.in_use():
                if at is None:
                    if can_branch and PYTHON in session.runtime.languages:
                        await session.runtime.prepare(PYTHON)
                    session.cells.report_added_files()
                    # A fork in the `state_dir` is whole from the start.
                    in_memory = can_branch and (is_temporary or not session.is_durable)
                    capture = await session.states.capture(in_memory=in_memory, with_directory=True)
                    report.inherit(session.report)
                else:
                    capture = await session.checkpointer.read(at)
                state = replace(capture.state, files={n: it for n, it in capture.state.files.items() if n != SHARED})
                if at is not None and layout.directory:
                    state.files[WORKSPACE] = (await session.files.capture({}, with_directory=True))[0][WORKSPACE]
                    report.add(Notice("files", _DIRECTORY_AS_IT_IS))
                report.add(*of_kind("left_out", state.notices))
                report.add(*describe_shared_memory(capture.state.files.get(SHARED, Tree()).entries))
                snapshot = capture.snapshot if can_branch and capture.snapshot and capture.snapshot.number else None
                options = await offload(read_saved_options, layout)
                is_only_in_memory = at is None and snapshot is not None and PYTHON not in state.parts
                yield cls(state, stored.chunks, options, report, session, snapshot, is_only_in_memory)
        finally:
            await offload(stored.sweep)

    @classmethod
    @contextlib.asynccontextmanager
    async def clean(cls, session: LocalSession) -> AsyncIterator[Self]:
        """Yields a session's options and added packages, with none of its variables or files."""
        chunks = session.runtime.archive.stored.chunks
        with chunks.in_use():
            state = State(0, {}, await session.files.capture_packages())
            yield cls(state, chunks, await offload(read_saved_options, session.files.layout))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Blocks. Returns the source that `export` has written."""
        fields, chunks, report = json.loads((folder / _EXPORTED).read_bytes()), Chunks(folder / "chunks"), Report()
        chunks.read_index()
        report.notices, report.state = [Notice(*each) for each in fields["notices"]], fields["state"]
        report.uploads = fields["uploads"]
        return cls(State.read(chunks, tuple(map(tuple, fields["document"]))), chunks, fields["options"], report)

    def export(self, folder: Path) -> None:
        """Blocks. Writes all that forks need to an empty folder, for another node."""
        with explained("The session could not be sent to another node"):
            (chunks := Chunks(folder / "chunks")).take(self.chunks, self.state.digests())
            fields: dict[str, object]
            fields = {"options": self.options, "notices": self.report.notices, "state": self.report.state}
            fields |= {"uploads": self.report.uploads, "document": self.state.write(chunks)}
            (folder / _EXPORTED).write_text(json.dumps(fields))

    async def save(self) -> None:
        """Adds the Python variables to the state, unless it has them."""
        if self.session and self.is_only_in_memory:
            self.state = replace(self.state, parts=(await self.session.states.capture()).state.parts)
            self.is_only_in_memory = False


async def make_forks(
    factory: SessionFactory, source: ForkSource, links: list[PoolLink], *, reseed: bool
) -> dict[str, LocalSession]:
    """Returns a fork for each link. After a failure, none is left."""
    forks: dict[str, LocalSession] = {}
    try:
        for link in links:
            forks[link.session_id] = await _copy(factory, source, link, reseed=reseed)
        others = await _start_branches(factory, source, list(forks.values()), reseed=reseed)
        if others and source.is_only_in_memory:
            await source.save()
            for fork in others:
                await _take_variables(fork.runtime.archive, source, reseed=reseed)
    except BaseException:
        for fork in forks.values():
            await fork.cells.settled()
            await fork.runtime.stop(keep_files=False)  # Or a branch would run its parent's exit handlers.
            with contextlib.suppress(StateError):  # The bucket has failed, and its record of the fork will expire.
                await fork.close(delete=True)
        raise
    return forks


async def _copy(factory: SessionFactory, source: ForkSource, link: PoolLink, *, reseed: bool) -> LocalSession:
    """Makes a fork that has no kernel yet. It gets its place in the `state_dir` only once it is whole."""
    raise_descriptor_limit()
    report, state_dir = Report(), None if source.is_temporary else factory.state_dir
    report.inherit(source.report)
    stored = (
        await state_dir.draft(link.session_id) if state_dir else StoredSession(factory.scratch.new_folder("session"))
    )
    archive = Archive(stored, link.session_id, factory.provisioner.isolation, factory.options.ttl, report)
    archive.execution_count = source.state.execution_count
    try:
        await offload(_take_files, stored, source)
        await _take_variables(archive, source, reseed=reseed)
        if state_dir:
            parent = source.session.runtime.archive.stored if source.session else None
            await state_dir.publish(stored, link.session_id, parent)
    except BaseException:
        await offload(stored.delete)
        raise
    fork = LocalSession(link, factory, Layout(stored.folder, None), report, archive)
    fork.files.is_temporary = source.is_temporary
    if source.session:
        fork.runtime.seeds.inherit(source.session.runtime.seeds)
    return fork


def _take_files(stored: StoredSession, source: ForkSource) -> None:
    with explained(f"The fork's folder {stored.folder} cannot be written"):
        stored.chunks.take(source.chunks, source.state.digests())
    fill_folder(stored, source.state, source.options)


async def _take_variables(archive: Archive, source: ForkSource, *, reseed: bool) -> None:
    parts: dict[str, Part] = dict(source.state.parts)
    if PYTHON in parts:
        parts[PYTHON] = parts[PYTHON].model_copy(update={"is_forked": True, "reseed": reseed})
    with explained("The saved variables could not be copied"):
        await offload(archive.stored.chunks.take, source.chunks, digests_of(part.content for part in parts.values()))
    await archive.commit(parts=parts, execution_count=source.state.execution_count)


async def _start_branches(
    factory: SessionFactory, source: ForkSource, forks: list[LocalSession], *, reseed: bool
) -> list[LocalSession]:
    """Starts forks as branches, for as long as that works and there is room. Returns the other forks."""
    snapshot, parent = source.snapshot, source.session and source.session.runtime.kernel
    waiting, failed = forks[::-1], list[LocalSession]()

    async def start_some(most: int) -> None:
        for _ in range(most):
            if not (snapshot and parent and waiting and (factory.has_room or source.is_temporary)) or failed:
                return
            fork = waiting.pop()
            if await fork.runtime.start_as_branch(parent, snapshot, reseed=reseed):
                fork.cells.settle_later()
            else:
                failed.append(fork)

    await start_some(1)  # The first moves the parent, and shows whether it can move.
    for outcome in await asyncio.gather(*(start_some(len(forks)) for _ in range(_AT_ONCE)), return_exceptions=True):
        if outcome:
            raise outcome
    return failed + waiting
