"""Keeps a session's copy in its bucket up to date: in the background after each change, and before it is given up."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from typing import Literal

from kernelexec import background
from kernelexec.background import offload
from kernelexec.errors import ClosedError, KernelExecError, StateError
from kernelexec.models.notices import Notice, as_fields
from kernelexec.session import saving
from kernelexec.session.runtime import Runtime
from kernelexec.session.settings import read_saved_options
from kernelexec.state.bucket import BucketSession, TakenOverError, Upload
from kernelexec.state.files import SHARED
from kernelexec.state.states import State

RETRY_SECONDS = 5.0
_CONFIRM_SECONDS = 2

logger = logging.getLogger("kernelexec")


class Uploader:
    """A call waits for the bucket only to open the session or to give it up, or after the host's lease has lapsed."""

    def __init__(self, runtime: Runtime, saver: saving.SessionSaver, stored: BucketSession) -> None:
        self._runtime = runtime
        self._saver = saver
        self._stored = stored
        self._sending = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_due = self._is_stopped = False
        self._rested_at = 0.0
        self._failure: Notice | None = None
        saver.after_autosave = lambda: self._schedule(0)

    def note_use(self) -> None:
        if not self._saver.is_scheduled:  # Otherwise the files go with the variables.
            self._schedule(saving.AUTOSAVE_SECONDS)

    async def confirm(self) -> None:
        """Raises `TakenOverError` if another host has the session. If there is no telling, the next result says so."""
        claim = self._stored.claim
        if claim.is_sure:
            return
        try:
            async with asyncio.timeout(_CONFIRM_SECONDS if claim.is_cut_off else None):
                await claim.confirm()
        except TakenOverError:
            raise
        except (StateError, TimeoutError):
            self._report("The bucket is out of reach, so another host may have gone on with the session meanwhile.")

    async def upload(self) -> None:
        """Sends the files and the saved variables. This is for the session's turn, as is `release`."""
        await (await self._capture("open"))

    async def release(self) -> None:
        """Leaves the session to the bucket, for any host to wake. After an error, this host still has it."""
        if not self._is_stopped:
            await (await self._capture("abandoned" if self._runtime.archive.unsaved.languages else "saved"))
            await self._stop()

    async def close(self, *, delete: bool) -> None:
        """Gives the session up, whether or not that can be saved. One that is another host's by now stays as it is."""
        claim = self._stored.claim
        try:
            if delete:
                await self._stop()
                await claim.erase("deleted")
            else:
                await self.release()
        except KernelExecError as error:
            if delete and not isinstance(error, TakenOverError):
                raise
            logger.warning("The bucket lacks this host's last work on session %r. %s", claim.record.session_id, error)
        finally:
            await self._stop()
            claim.close()

    async def _stop(self) -> None:
        self._is_stopped = True
        if self._timer:
            self._timer.cancel()
        if self._task:
            await background.cancel_and_wait(self._task)

    def _schedule(self, seconds: float) -> None:
        self._is_due = True
        if not (self._timer or self._task or self._is_stopped):
            seconds = max(seconds, self._rested_at - time.monotonic())
            self._timer = background.get_loop().call_later(seconds, self._begin)

    def _begin(self) -> None:
        self._timer, self._task = None, background.start(self._upload_between_calls())

    async def _upload_between_calls(self) -> None:
        sending: list[Awaitable[None]] = []

        async def capture() -> None:
            sending.append(await self._capture("open"))

        try:
            await self._runtime.link.in_turn(capture)
            await sending[0]
        except (ClosedError, TakenOverError):  # The next call hears of it.
            return
        except KernelExecError as error:
            self._report(str(error))
            self._is_due, self._rested_at = True, max(self._rested_at, time.monotonic() + RETRY_SECONDS)
        finally:
            self._task = None
        if self._is_due:
            self._schedule(saving.AUTOSAVE_SECONDS)

    async def _capture(self, status: Literal["open", "saved", "abandoned"]) -> Awaitable[None]:
        """Takes the session as it is, which needs its turn. Returns the sending of that, which does not."""
        runtime, archive, stored = self._runtime, self._runtime.archive, self._stored
        archive.require_whole()
        await self._sending.acquire()
        began, like, self._is_due = time.monotonic(), stored.latest.files if stored.latest else {}, False
        try:
            with stored.chunks.in_use():
                files, notices = await runtime.files.capture(like, with_directory=False)
                files.pop(SHARED, None)
                changes = as_fields(each for each in runtime.report.notices if each != self._failure)
                if status == "open":  # No hibernation has dropped any language's state.
                    changes["languages"] = []
                manifest = archive.next_manifest(execution_count=runtime.history.execution_count, **changes)
                state = State(manifest.execution_count, manifest.parts, files, notices, await offload(stored.kept))
                options = await offload(read_saved_options, runtime.files.layout)
                upload = Upload(state, manifest, list(stored.checkpoints().values()), options)
                index, names = await offload(stored.pack, upload)
        except BaseException:
            self._sending.release()
            raise
        finally:
            self._rested_at = saving.rested_at(began)

        async def send() -> None:
            await stored.send(index, names, status)
            self._take_back_report()

        sending = background.start(send())
        sending.add_done_callback(lambda _: self._sending.release())
        return sending

    def _report(self, reason: str) -> None:
        self._take_back_report()
        record = self._stored.claim.record
        saved = f"is saved in its bucket only up to cell {record.execution_count}" if record.index else "is not saved"
        self._failure = Notice("not_saved", f"The session {saved}. It goes on here, and saving is retried. {reason}")
        self._runtime.report.add(self._failure)

    def _take_back_report(self) -> None:
        report = self._runtime.report
        report.notices = [each for each in report.notices if each != self._failure]
