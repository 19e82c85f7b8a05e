"""Saves a session's variables: in the background soon after they change, and at once when it is put away."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from kernelexec import background
from kernelexec.client import transfer
from kernelexec.client.kernel import Answer
from kernelexec.client.messages import Reply
from kernelexec.client.worker import describe_unsaved, fault, save_variables
from kernelexec.engine.archive import Archive
from kernelexec.engine.report import Report
from kernelexec.engine.runtime import Runtime
from kernelexec.errors import ClosedError, KernelExecError, StateError
from kernelexec.languages import PYTHON
from kernelexec_kernel.wire import Message

CHECKPOINT_SECONDS = 2.0
# A large session is saved less often, so that saving takes at most a fifth of the time.
_PAUSE_PER_SECOND_OF_SAVING = 4

InTurn = Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]


class Checkpoints:
    def __init__(self, runtime: Runtime, archive: Archive, report: Report, in_turn: InTurn) -> None:
        """`in_turn` runs work between the session's calls."""
        self._runtime = runtime
        self._archive = archive
        self._report = report
        self._in_turn = in_turn
        self._unsaved: Counter[str] = Counter()
        self._left_out: dict[str, tuple[int, set[str]]] = {}
        """For each language, the version of the state that was last saved, and the names that the save lacks."""
        self._pause = CHECKPOINT_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        runtime.observers.append(self._note_change)

    async def save_now(self) -> list[str]:
        """Saves between calls, and returns notices of what was left out. Threads may have worked since an autosave."""
        return await self._save(
            {each for each in self._runtime.changed_languages if self._runtime.language(each).can_save}
        )

    async def stop(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        async with self._archive.writing:
            pass

    def _note_change(self, language: str) -> None:
        if self._runtime.language(language).can_save:
            self._unsaved[language] += 1
        self._archive.note_unsaved(self._runtime.execution_count, [language])
        self._schedule()

    def _schedule(self) -> None:
        if self._timer is None and self._unsaved and not self._stopped:
            self._timer = background.get_loop().call_later(self._pause, lambda: background.start(self._checkpoint()))

    async def _checkpoint(self) -> None:
        began = time.monotonic()
        try:
            from_snapshot = await self._save_from_snapshot()
            self._pause = max(CHECKPOINT_SECONDS, _PAUSE_PER_SECOND_OF_SAVING * (time.monotonic() - began))
            if self._unsaved.keys() - ({PYTHON} if from_snapshot else set()):
                with contextlib.suppress(ClosedError):
                    await self._in_turn(self._save_unless_stopped)
        except KernelExecError as error:
            self._report.add(f"An autosave failed, and will be tried again after the next change. {error}")
            return
        finally:
            self._timer = None
        self._schedule()

    async def _save(self, languages: set[str]) -> list[str]:
        notices = []
        async with self._archive.writing:  # Or a checkpoint under way could land on top of this.
            unsaved, self._unsaved = self._unsaved, Counter()
        try:
            for language in sorted(languages & self._runtime.languages):
                version, left_out = self._left_out.get(language, (None, None))
                is_same_state = version == self._runtime.versions[language]
                reply = await save_live(self._runtime, self._archive, language, left_out if is_same_state else None)
                self._left_out[language] = (self._runtime.versions[language], {each.name for each in reply.unsaved})
                notices += describe_unsaved(reply, "saved")
        except BaseException:
            self._unsaved.update(unsaved)
            raise
        return notices

    async def _save_unless_stopped(self) -> None:
        if not self._stopped:
            began = time.monotonic()
            await self._save(set(self._unsaved))
            self._pause = max(self._pause, _PAUSE_PER_SECOND_OF_SAVING * (time.monotonic() - began))

    async def _save_from_snapshot(self) -> bool:
        """Whether that was possible. It needs no turn, so a long cell does not delay it."""
        runtime, timeline = self._runtime, self._runtime.timeline
        async with self._archive.writing:
            point, kernel = timeline.latest, runtime.kernel
            if self._stopped or not (kernel and point and point.snapshot and PYTHON in self._unsaved):
                return False
            if not timeline.is_current:  # The snapshot may be older than what is saved.
                return False
            changes, version, worker = self._unsaved[PYTHON], runtime.versions[PYTHON], runtime.worker(PYTHON)
            async with transfer.parcel(kernel, beside_cells=True) as parcel:
                memory = await worker.state_size()
                request = {"path": parcel.path_inside}
                answer = await kernel.save_snapshot(request, point.snapshot, worker.transfer_seconds)
                if fault(answer):
                    return False
                content = parcel.chunks(answer.reply.segments)
                await self._archive.add_part(content, PYTHON, point.cell, point.seeds, memory)
            self._left_out[PYTHON] = (version, {each.name for each in answer.reply.unsaved})
            if self._unsaved[PYTHON] == changes:
                del self._unsaved[PYTHON]
            return True


async def save_live(runtime: Runtime, archive: Archive, language: str, may_lack: set[str] | None = None) -> Reply:
    """Saves from the worker itself, into this session's archive or into a fork's.

    `may_lack` are the names that an earlier save of the same state has left out. To fail on any other is an error.
    """

    async def ask(request: Message) -> Answer:
        apart = not runtime.timeline.is_current  # No snapshot could take a crashed worker's place.
        return await runtime.ask(language, lambda worker: worker.request(request | {"apart": apart}))

    worker = await runtime.prepare(language)
    async with transfer.parcel(worker.kernel) as parcel:
        memory = await worker.state_size()
        answer = await save_variables(parcel, ask)
        problem = fault(answer)
        for each in answer.reply.unsaved if may_lack is not None else ():
            if each.is_fault and each.name not in (may_lack or ()):
                problem = f"`{each.name}` was saved before, but this time {each.reason}"
        if problem:
            raise StateError(f"The session could not be saved: {problem}")
        async with archive.writing:
            content, seeds = parcel.chunks(answer.reply.segments), runtime.seeds.sent[language]
            await archive.add_part(content, language, runtime.execution_count, seeds, memory)
    return answer.reply
