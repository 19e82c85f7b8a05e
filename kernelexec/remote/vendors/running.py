"""A prepared cell's run in a vendor's sandbox. It is sent once, whatever becomes of the request."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Iterable, Mapping
from typing import TypeVar

from kernelexec.backends.execution import Execution
from kernelexec.background import cancel_and_wait
from kernelexec.errors import KernelError
from kernelexec.kernel import images, messages
from kernelexec.kernel.replies import Answer, StopReason
from kernelexec.kernel.transcript import Transcript
from kernelexec.models import FileChange
from kernelexec.remote.vendors.guest import Guest, GuestFile, GuestReply, NoReplyError
from kernelexec.remote.vendors.sandbox import (
    JAVASCRIPT,
    REQUEST_SECONDS,
    IPythonSandbox,
    Response,
    SandboxGoneError,
    VendorSandbox,
)
from kernelexec.workspace import names, tracker
from kernelexec_kernel.guest import PREFIX
from kernelexec_kernel.text import TerminalCleaner

T = TypeVar("T")

GRACE_SECONDS = 15.0
"""A cell has this long to end and be reported, once it has been told to stop."""
MAX_STREAMED_CHARACTERS = 200_000_000
"""Output is streamed only up to this, since E2B's client keeps all of it in memory."""

_GONE = "went with its sandbox, which expired or was deleted"
_NOT_REPEATED = "The cell may have run, and was not sent again."
_LIMITS = {
    "most": tracker.MAX_REPORTED_FILES,
    "file_bytes": tracker.MAX_INLINE_FILE_BYTES,
    "cell_bytes": tracker.MAX_INLINE_CELL_BYTES,
}


class CellRun:
    def __init__(self, execution: Execution, timeout: float, max_output: int) -> None:
        self.cell = execution.cell
        self.transcript = Transcript(max_output, execution.on_event)
        self.files: list[FileChange] = []
        self.sandbox_is_lost = False
        """This is true if the sandbox is gone, or is busy with a cell that only deleting it can stop."""
        self._timeout = timeout
        self._stop = asyncio.Event()
        self._reason: StopReason | None = None
        self._cleaners = {"stdout": TerminalCleaner(), "stderr": TerminalCleaner()}
        self._streamed = 0

    def interrupt(self) -> None:
        self._stop.set()

    async def perform(self, guest: Guest) -> Answer[GuestReply]:
        if self._stop.is_set():
            return Answer(GuestReply(), 0, "interrupted")
        began, reply, death = time.monotonic(), None, None
        try:
            if isinstance(guest.sandbox, IPythonSandbox):
                reply = await self._in_ipython(guest, guest.sandbox)
            else:
                reply = await self._in_namespace(guest)
            self.sandbox_is_lost = reply is None
        except SandboxGoneError:
            self.sandbox_is_lost, death = True, _GONE
        except NoReplyError as error:
            if not isinstance(guest.sandbox, IPythonSandbox):
                self._take(error.response, set())
            death = "died while the cell ran"
        except KernelError as error:
            raise KernelError(f"{error}. {_NOT_REPEATED}") from error
        if reply is None:
            return Answer(GuestReply(died=1), time.monotonic() - began, self._reason, death)
        self._take_files(reply.files)
        return Answer(reply, reply.seconds, "timeout" if reply.timed_out else self._reason)

    async def perform_javascript(
        self, sandbox: VendorSandbox, env: Mapping[str, str], files: Mapping[str, bytes]
    ) -> Answer[GuestReply]:
        """Runs the cell as the service does, with no guest. So the time limit is the host's alone."""
        if self._stop.is_set():
            return Answer(GuestReply(), 0, "interrupted")
        began, reply, death = time.monotonic(), None, None
        try:
            if isinstance(sandbox, IPythonSandbox):
                reply = await self._in_kernel(sandbox, env)
            else:
                reply = await self._in_own_sandbox(sandbox, files)
        except SandboxGoneError:
            death = _GONE
        except KernelError as error:
            raise KernelError(f"{error}. {_NOT_REPEATED}") from error
        self.sandbox_is_lost = reply is None
        return Answer(reply or GuestReply(died=1), time.monotonic() - began, self._reason, death)

    async def report_files(self, guest: Guest) -> None:
        """Asks the guest which files a cell in another language has changed."""
        reply, _ = await guest.ask({"action": "report_files", "limits": _LIMITS})
        self._take_files(reply.files)
        self.transcript.note("files", *reply.notices)

    async def _in_kernel(self, sandbox: IPythonSandbox, env: Mapping[str, str]) -> GuestReply | None:
        error = await self._until_stopped(sandbox.run_cell(self.cell.code, self._receive, JAVASCRIPT, env), grace=0)
        if self._reason:
            try:
                await asyncio.wait_for(sandbox.wait_until_idle(JAVASCRIPT), GRACE_SECONDS)
            except TimeoutError:
                return None
        if error:
            error = error.model_copy(update={"traceback": error.traceback or f"{error.name}: {error.value}"})
        return GuestReply(started=True, error=error, exit_code=int(bool(error)))

    async def _in_own_sandbox(self, sandbox: VendorSandbox, files: Mapping[str, bytes]) -> GuestReply | None:
        exchange = sandbox.exchange(self.cell.code, files, "", self._timeout + REQUEST_SECONDS)
        if (response := await self._until_stopped(exchange, grace=0)) is None:
            return None
        self._take(response, set(response.files))
        written = sorted(response.files.items())[: tracker.MAX_REPORTED_FILES]
        self._take_files(GuestFile(path=path, size=len(content), content=content) for path, content in written)
        if len(written) < len(response.files):
            notice = f"{len(response.files):,} files changed; the list was cut short at {len(written):,}."
            self.transcript.note("files", notice)
        return GuestReply(started=True, exit_code=int(bool(response.exit_code)))

    def _take_files(self, files: Iterable[GuestFile]) -> None:
        self.files = [
            FileChange(
                path=file.path,
                change=file.change,
                size=file.size,
                mime_type=names.mime_type(file.path),
                data=None if file.content is None else base64.b64encode(file.content).decode(),
            )
            for file in files
        ]

    async def _in_ipython(self, guest: Guest, sandbox: IPythonSandbox) -> GuestReply | None:
        await self._until_stopped(sandbox.run_cell(self.cell.code, self._receive))
        if self._reason == "timeout":
            return None
        try:
            async with asyncio.timeout(GRACE_SECONDS if self._reason else None):
                if self._reason:
                    await sandbox.wait_until_idle()
                return (await guest.ask({"action": "report", "limits": _LIMITS}))[0]
        except TimeoutError:
            return None

    async def _in_namespace(self, guest: Guest) -> GuestReply | None:
        request = {"action": "run", "limits": _LIMITS}
        answered = await self._until_stopped(guest.ask(request, self._timeout + REQUEST_SECONDS))
        if answered is None:
            return None
        reply, response = answered
        self._take(response, {file.path for file in reply.files})
        for figure in reply.figures:
            self._show_picture(figure)
        if reply.value is not None:
            data = {"text/plain": reply.value}
            self._receive(messages.Shown(type="display", data=data, is_result=True, truncated=reply.truncated))
        return reply

    async def _until_stopped(self, work: Awaitable[T], grace: float | None = None) -> T | None:
        """Awaits a cell until the host's deadline, which is for a cell that ignores the guest's time limit."""
        working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(self._stop.wait())
        seconds = self._timeout + (GRACE_SECONDS if grace is None else grace)
        await asyncio.wait((working, stopping), timeout=seconds, return_when="FIRST_COMPLETED")
        stopping.cancel()
        if working.done():
            return working.result()
        self._reason = "interrupted" if self._stop.is_set() else "timeout"
        await cancel_and_wait(working)
        return None

    def _take(self, response: Response, workspace_files: set[str]) -> None:
        self._receive(messages.Stream(type="stream", name="stdout", text=response.stdout, omitted=0, tail=""))
        self._receive(messages.Stream(type="stream", name="stderr", text=response.stderr, omitted=0, tail=""))
        # The other files are what the service made of the cell's charts.
        for name, content in response.files.items():
            if name not in workspace_files and not name.startswith(PREFIX):
                self._show_picture(content)

    def _show_picture(self, content: bytes) -> None:
        if image := images.from_base64(base64.b64encode(content).decode()):
            self._receive(messages.Shown(type="display", data={image.mime_type: image.data}))

    def _receive(self, message: messages.Stream | messages.Shown) -> None:
        if isinstance(message, messages.Stream):
            self._streamed += len(message.text)
            cleaner = self._cleaners[message.name]
            text = cleaner.feed(message.text)
            message = message.model_copy(update={"text": text, "has_guessed": cleaner.has_guessed})
            if message.text:
                self.transcript.receive(message)
        else:
            self._streamed += sum(len(each) for each in message.data.values() if isinstance(each, str))
            self.transcript.receive(message)
        if self._streamed > MAX_STREAMED_CHARACTERS:
            self.transcript.note("output", f"A cell is stopped after {MAX_STREAMED_CHARACTERS:,} characters of output.")
            self.interrupt()
