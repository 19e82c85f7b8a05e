"""Saves a session's variables: when asked, and in a `state_dir` also in the background soon after they change."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from kernelexec import background
from kernelexec.errors import ClosedError, KernelExecError, StateError
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Answer, SaveReply
from kernelexec.kernel.worker import describe_unsaved, save_variables
from kernelexec.models.notices import Notice
from kernelexec.session.runtime import Runtime

AUTOSAVE_SECONDS = 2.0
# A large session is saved less often, so that saving takes at most a fifth of the time.
_PAUSE_PER_SECOND_OF_SAVING = 4


def rested_at(began: float) -> float:
    """Returns when to save next at the earliest, after a save that has just ended."""
    now = time.monotonic()
    return now + _PAUSE_PER_SECOND_OF_SAVING * (now - began)


class SessionSaver:
    """Saves variables into the session's archive."""

    def __init__(self, runtime: Runtime) -> None:
        self.after_autosave: Callable[[], None] = lambda: None
        self._runtime = runtime
        self._history = runtime.history
        self._archive = runtime.archive
        self._rested_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._is_saving_live = False
        if self._archive.stored.is_durable:
            runtime.follow_changes(self._schedule)

    @property
    def is_scheduled(self) -> bool:
        """Tells whether an autosave is waiting or running."""
        return self._timer is not None

    async def save(self, languages: set[str]) -> list[Notice]:
        """Saves between calls, and returns notices of what was left out. Threads may have worked since an autosave."""
        notices = []
        async with self._archive.writing:  # Waits for a save from a snapshot, which must not land on top of this one.
            self._is_saving_live = True
        try:
            for language in sorted(languages):
                with self._archive.stored.chunks.in_use():
                    notices += describe_unsaved(await self._save_live(language), "saved")
        finally:
            self._is_saving_live = False
            await background.offload(self._archive.stored.sweep)
        return notices

    async def stop(self) -> None:
        """Cancels the next autosave, and waits for one that is being written."""
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        async with self._archive.writing:
            pass

    def _note_saved(self, language: str, version: int, reply: SaveReply) -> None:
        left_out = [each.name for each in reply.unsaved]
        self._archive.unsaved.saved(language, version, left_out, self._history.execution_count)

    def _schedule(self) -> None:
        if self._timer is None and self._runtime.due_languages and not self._stopped:
            pause = max(AUTOSAVE_SECONDS, self._rested_at - time.monotonic())
            self._timer = background.get_loop().call_later(pause, lambda: background.start(self._autosave()))

    async def _autosave(self) -> None:
        began = time.monotonic()
        try:
            from_snapshot = await self._save_from_snapshot()
            self._rested_at = max(self._rested_at, rested_at(began))
            if self._runtime.due_languages - ({PYTHON} if from_snapshot else set()):
                with contextlib.suppress(ClosedError):
                    await self._runtime.link.in_turn(self._save_unless_stopped)
        except KernelExecError as error:
            self._runtime.report.add(
                Notice("not_saved", f"An autosave failed, and will be tried again after the next change. {error}")
            )
            return
        finally:
            self._timer = None
            self.after_autosave()
        self._schedule()

    async def _save_unless_stopped(self) -> None:
        if not self._stopped:
            began = time.monotonic()
            await self.save(self._runtime.due_languages)
            self._rested_at = max(self._rested_at, rested_at(began))

    async def _save_from_snapshot(self) -> bool:
        """Saves Python's state from its snapshot, which no running cell delays. Returns whether that was possible."""
        history, archive = self._history, self._archive
        async with archive.writing:
            snapshot, kernel = history.head.snapshot, self._runtime.kernel
            if self._stopped or self._is_saving_live or PYTHON not in self._runtime.due_languages:
                return False
            if not (kernel and snapshot and snapshot.number):
                return False
            version, worker = archive.unsaved.version(PYTHON), self._runtime.worker(PYTHON)
            try:
                async with transfer.payload(kernel, beside_cells=True) as payload:
                    memory = await worker.state_size()
                    known = await archive.known_chunks(PYTHON)
                    request = requests.SaveSnapshot(
                        snapshot.number, payload.path_inside, known, worker.transfer_seconds
                    )
                    answer = await kernel.save_snapshot(request)
                    if answer.fault:
                        return False
                    chunks = payload.saved_chunks(answer.reply)
                    await archive.add_part(chunks, PYTHON, snapshot.cell, snapshot.seeds, memory)
                    self._note_saved(PYTHON, version, answer.reply)
            finally:
                await background.offload(archive.stored.sweep)
            return True

    async def _save_live(self, language: str) -> SaveReply:
        """Saves from the worker itself. To fail on a name that an earlier save of this state has kept is an error."""
        runtime, history, archive = self._runtime, self._history, self._archive

        async def ask(request: requests.Save) -> Answer[SaveReply]:
            # With no snapshot to take a crashed worker's place, it saves in a child.
            request = replace(request, apart=not history.is_current, known=await archive.known_chunks(language))
            return await runtime.ask(language, lambda worker: worker.request(request))

        worker, may_lack = await runtime.prepare(language), archive.unsaved.left_out(language)
        async with transfer.payload(worker.kernel) as payload:
            memory = await worker.state_size()
            answer = await save_variables(payload, ask)
            problem = answer.fault
            for each in answer.reply.unsaved:
                if each.is_fault and may_lack is not None and each.name not in may_lack:
                    problem = f"`{each.name}` was saved before, but this time {each.reason}"
            if problem:
                raise StateError(f"The session could not be saved: {problem}")
            async with archive.writing:
                chunks, seeds = payload.saved_chunks(answer.reply), runtime.seeds.sent[language]
                await archive.add_part(chunks, language, history.execution_count, seeds, memory)
                self._note_saved(language, archive.unsaved.version(language), answer.reply)
        return answer.reply
