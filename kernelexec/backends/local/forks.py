"""Makes forks of a session: as branches that share its memory where that can be done, and else from saved variables."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from kernelexec.backends.local import temporary
from kernelexec.backends.local.archive import Archive
from kernelexec.backends.local.factory import SessionFactory
from kernelexec.backends.local.files import MAX_COPIED_BYTES
from kernelexec.backends.local.link import PoolLink
from kernelexec.backends.local.session import LocalSession
from kernelexec.backends.local.session_state import (
    PACKAGES,
    WORKSPACE,
    SessionState,
    copy_folders,
    copy_variables,
    existing,
    folders_of,
    forked,
    savable_languages,
)
from kernelexec.backends.local.storage import SavedSession
from kernelexec.backends.report import Report
from kernelexec.background import offload
from kernelexec.errors import WorkspaceError
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.launchers.folders import Layout
from kernelexec.workspace import copy_tree, remove_tree

# Each branch on its way has two more copies of the snapshot, which count as its parent's snapshots.
_AT_ONCE = 2
_DIRECTORY_AS_IT_IS = (
    "This fork has the working directory's files as they were when it was made, not at the checkpoint."
)


@dataclass
class ForkSource:
    """What forks are made from. If that is a live session, its turn is held for as long as this is used."""

    state: SessionState
    session: LocalSession | None = None
    draft: Archive | None = None
    """The session's present variables are saved here, once a fork needs them."""
    unsaved: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls, session: LocalSession, at: str | None, *, can_branch: bool
    ) -> contextlib.AbstractAsyncContextManager[Self]:
        """Yields the session at a checkpoint, or with None as it is now."""
        can_branch = (
            can_branch and session.files.layout.directory is None
        )  # A fork's workspace would have another path.
        return cls._now(session, can_branch) if at is None else cls._at_checkpoint(session, at, can_branch)

    @classmethod
    @contextlib.asynccontextmanager
    async def _at_checkpoint(cls, session: LocalSession, name: str, can_branch: bool) -> AsyncIterator[Self]:
        state, layout = await session.checkpointer.state_at(name), session.files.layout
        if layout.directory:
            state.folders[WORKSPACE] = layout.directory
            state.notices.append(_DIRECTORY_AS_IT_IS)
        yield cls(replace(state, options=layout.options, snapshot=state.snapshot if can_branch else None), session)

    @classmethod
    @contextlib.asynccontextmanager
    async def _now(cls, session: LocalSession, can_branch: bool) -> AsyncIterator[Self]:
        runtime, layout = session.runtime, session.files.layout
        async with session.checkpointer.draft() as (draft, report):
            languages, snapshot = savable_languages(runtime, report), None
            if can_branch and PYTHON in languages:
                await runtime.prepare(PYTHON)
                snapshot = await runtime.snapshot_now()
            session.report_added_files()
            state = SessionState(
                folders={},
                journal=layout.journal,
                execution_count=runtime.history.execution_count,
                parts_folder=draft.saved.folder,
                notices=report.notices,
                options=layout.options,
                snapshot=snapshot,
            )
            source = cls(state, session, draft, languages)
            await source.save(languages - {PYTHON} if snapshot else languages)
            state.folders = existing(folders_of(layout, runtime.kernel))  # Saving may have started a kernel.
            yield source

    async def save(self, languages: set[str] | None = None) -> None:
        """Saves these languages' variables, or all, unless that has been done."""
        languages = set(self.unsaved if languages is None else languages)
        if self.session and self.draft and self.draft.saved.manifest and languages:
            await copy_variables(self.session.runtime, self.draft, languages)
            self.state.parts = self.draft.saved.manifest.parts
            self.unsaved -= languages

    def new_report(self) -> Report:
        """Returns what a fork's first result has to tell."""
        report = Report()
        if self.session and self.draft:
            report.inherit(self.session.report)
        report.add(*self.state.notices)
        return report


async def make_forks(
    factory: SessionFactory, source: ForkSource, links: list[PoolLink], *, reseed: bool
) -> dict[str, LocalSession]:
    """Returns a fork for each link. After a failure, none is left."""
    forks: dict[str, LocalSession] = {}
    try:
        if factory.store:  # A fork in the `state_dir` is whole from the start.
            await source.save()
        for link in links:
            forks[link.session_id] = await _copy(factory, source, link, reseed=reseed)
        others = await _start_branches(factory, source, list(forks.values()), reseed=reseed)
        if others:
            await source.save()
        if source.state.parts and not factory.store:
            for fork in forks.values():
                await _link_variables(await fork.checkpointer.require_archive(), source.state, reseed=reseed)
    except BaseException:
        for fork in forks.values():
            await fork.settled()
            await fork.runtime.stop(keep_files=False)  # Or a branch would run its parent's exit handlers.
            await fork.close(delete=True)
        raise
    return forks


async def export(source: ForkSource, target: Archive, report: Report) -> None:
    """Writes a state to the folder of `target`, whose report is `report`, for `SessionState.read` on another node."""
    await source.save()
    report.inherit(source.new_report())
    await offload(_copy_files, source.state, target.saved.folder, report)
    await _link_variables(target, source.state, reseed=False)


async def _copy(factory: SessionFactory, source: ForkSource, link: PoolLink, *, reseed: bool) -> LocalSession:
    """Makes a fork that has no kernel yet. It gets its place in the `state_dir` only once it is whole."""
    report, store, isolation = source.new_report(), factory.store, factory.provisioner.isolation
    session_id, folder, saved, archive = link.session_id, factory.new_folder(), None, None
    try:
        if store:
            saved = await offload(SavedSession, folder, session_id)
            saved.admit(isolation)
        await offload(_copy_files, source.state, folder, report)
        if store and saved:
            archive = Archive(saved, session_id, isolation, factory.options.ttl, report)
            await _link_variables(archive, source.state, reseed=reseed)
            await offload(store.publish, saved, session_id)
            folder = saved.folder
    except BaseException:
        await (offload(saved.delete) if saved else offload(remove_tree, folder))
        raise
    fork = LocalSession(link, factory, Layout(folder, None), report, archive, source.state.execution_count)
    if source.session:
        fork.runtime.seeds.inherit(source.session.runtime.seeds)
    return fork


async def _link_variables(archive: Archive, state: SessionState, *, reseed: bool) -> None:
    await archive.link_parts(state.parts_folder, forked(state.parts, reseed=reseed), state.execution_count)


def _copy_files(state: SessionState, folder: Path, report: Report) -> None:
    folders = {
        name: path for name, path in state.folders.items() if name in (WORKSPACE, PACKAGES) or temporary.has_files(path)
    }
    try:
        layout = Layout.create(folder, None)
        copy_folders(folders, state.journal, layout, lambda _, old, new: copy_tree(old, new, MAX_COPIED_BYTES), report)
        if state.options and state.options.exists():
            shutil.copyfile(state.options, layout.options)
    except OSError as error:
        raise WorkspaceError(f"The fork's folder {folder} cannot be written: {error.strerror}") from error


async def _start_branches(
    factory: SessionFactory, source: ForkSource, forks: list[LocalSession], *, reseed: bool
) -> list[LocalSession]:
    """Starts forks as branches, for as long as that works and there is room. Returns the other forks."""
    snapshot, parent = source.state.snapshot, source.session and source.session.runtime.kernel
    waiting, failed = forks[::-1], list[LocalSession]()

    async def start_some(most: int) -> None:
        for _ in range(most):
            if not (snapshot and parent and waiting and factory.has_room) or failed:
                return
            fork = waiting.pop()
            if await fork.runtime.start_as_branch(parent, snapshot, reseed=reseed):
                fork.settle_later()
            else:
                failed.append(fork)

    await start_some(1)  # The first lifts the parent's limit on tasks.
    for outcome in await asyncio.gather(*(start_some(len(forks)) for _ in range(_AT_ONCE)), return_exceptions=True):
        if outcome:
            raise outcome
    return failed + waiting
