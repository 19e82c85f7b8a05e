"""A session's named checkpoints.

Each is a state in the store, so nothing that happens to a kernel can lose one. While its snapshot lasts, a restore or a
fork uses that in place of the saved Python variables.
"""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime

from kernelexec.background import offload
from kernelexec.errors import CheckpointError, CheckpointNotFoundError, LimitError, StateError
from kernelexec.kernel.limits.disk import DiskUsage
from kernelexec.models import CheckpointInfo
from kernelexec.session.runtime import Runtime
from kernelexec.session.states import Capture, States
from kernelexec.state import upgrade
from kernelexec.state.saved import SavedSession
from kernelexec.state.states import State
from kernelexec.state.stored import StoredCheckpoint
from kernelexec.state.writing import explained

MAX_CHECKPOINTS = 1000
MAX_BYTES = 64 * 2**30
_MOST_NAMED = 20


class SessionCheckpoints:
    """Makes, restores and removes one session's checkpoints, with a method for each of those operations."""

    def __init__(self, runtime: Runtime, states: States) -> None:
        self._runtime = runtime
        self._archive = runtime.archive
        self._stored = runtime.archive.stored
        self._states = states
        self._is_upgraded = False

    async def checkpoints(self) -> list[CheckpointInfo]:
        return [each.info for each in (await self._all()).values()]

    async def checkpoint(self, name: str) -> CheckpointInfo:
        """Keeps the present state. After a failure there is no checkpoint, and the session is as it was."""
        known, stored = await self._all(), self._stored
        if name in known:
            raise CheckpointError(f"There is already a checkpoint {name!r}. Drop it first, or use another name.")
        await self._require_room(known)

        def keep(state: State) -> None:
            with explained("The checkpoint could not be saved"):
                stored.put_checkpoint(StoredCheckpoint(info, state.write(stored.chunks)))

        try:
            with stored.chunks.in_use():
                capture = await self._states.capture()
                info = CheckpointInfo(
                    name=name,
                    parent=self._archive.checkpoint if self._archive.checkpoint in known else None,
                    execution_count=capture.state.execution_count,
                    created=datetime.now(UTC),
                    size=capture.state.size,
                    notices=[*capture.state.notices, *capture.unsaved],
                )
                await offload(keep, capture.state)
        finally:
            await offload(stored.sweep)
        await self._move_to(name)
        if capture.snapshot:
            await self._runtime.apply(self._runtime.history.checkpoint_made(name, capture.snapshot))
        return info

    async def drop_checkpoint(self, name: str) -> None:
        """Removes a checkpoint. Its children get its parent."""
        known, dropped = await self._all(), await self._find(name)
        for each in known.values():
            if each.info.parent == name:
                info = each.info.model_copy(update={"parent": dropped.info.parent})
                await offload(self._stored.put_checkpoint, replace(each, info=info))
        await offload(self._stored.remove_checkpoint, name)
        await offload(self._stored.sweep)
        if self._archive.checkpoint == name:
            await self._move_to(dropped.info.parent)
        await self._runtime.apply(self._runtime.history.checkpoint_dropped(name))

    async def read(self, name: str) -> Capture:
        """Returns the state that a checkpoint holds."""
        state = await offload(State.read, self._stored.chunks, (await self._find(name)).state)
        kernel = self._runtime.kernel
        return Capture(state, self._runtime.history.pinned.get(name) if kernel and kernel.is_alive else None)

    async def _all(self) -> dict[str, StoredCheckpoint]:
        if isinstance(self._stored, SavedSession) and not self._is_upgraded:
            await offload(upgrade.upgrade_checkpoints, self._stored)
            await offload(self._stored.checkpoints)
            self._is_upgraded = True
        return self._stored.checkpoints()

    async def _find(self, name: str) -> StoredCheckpoint:
        known = await self._all()
        if name not in known:
            latest = ", ".join(map(repr, list(known)[-_MOST_NAMED:]))
            has = f"{'Its latest are' if len(known) > _MOST_NAMED else 'It has'} {latest or 'none'}"
            raise CheckpointNotFoundError(f"The session has no checkpoint {name!r}. {has}.")
        return known[name]

    async def _require_room(self, known: dict[str, StoredCheckpoint]) -> None:
        if len(known) >= MAX_CHECKPOINTS:
            raise LimitError(f"A session can have {MAX_CHECKPOINTS:,} checkpoints. Drop some first.")
        # The sum counts a shared chunk once for each checkpoint, so it only says when to measure.
        may_be_full = sum(each.info.size for each in known.values()) >= MAX_BYTES
        if may_be_full and await offload(DiskUsage().add_path, self._stored.chunks.folder) >= MAX_BYTES:
            raise LimitError(f"The session's checkpoints take {MAX_BYTES / 2**30:g} GiB, the limit. Drop some first.")

    async def _move_to(self, name: str | None) -> None:
        if not self._archive.damage:
            async with self._archive.writing:
                with contextlib.suppress(StateError):  # It decides only the `parent` of the next checkpoint.
                    await self._archive.commit(checkpoint=name)
