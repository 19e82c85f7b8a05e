"""A session in a vendor's sandbox, which is made on first use and again when it has expired."""

import asyncio
import io
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from kernelexec import background
from kernelexec.backends.base import SessionBackend, refuse
from kernelexec.backends.execution import Execution
from kernelexec.backends.report import Report
from kernelexec.backends.seeds import Seed, SessionSeeds
from kernelexec.backends.targets import Target
from kernelexec.background import offload
from kernelexec.errors import (
    KernelError,
    KernelStartError,
    LimitError,
    UnsupportedError,
    UnsupportedLanguageError,
    VariableError,
    VariableNotFoundError,
    WorkspaceError,
    WorkspaceFileNotFoundError,
)
from kernelexec.kernel.languages import PYTHON, Language, canonical
from kernelexec.kernel.outcome import build_result
from kernelexec.kernel.replies import Answer
from kernelexec.models import ExecutionResult, FileInfo, SessionInfo, VariableInfo
from kernelexec.models.notices import Notice
from kernelexec.packing import pack_for_kernel, unpack_data
from kernelexec.remote.service import ServicePool
from kernelexec.remote.vendors.guest import Guest, GuestReply, NoReplyError
from kernelexec.remote.vendors.running import CellRun
from kernelexec.remote.vendors.sandbox import (
    JAVASCRIPT,
    REQUEST_SECONDS,
    Driver,
    IPythonSandbox,
    SandboxGoneError,
    VendorOptions,
    VendorSandbox,
)
from kernelexec.workspace import names
from kernelexec.workspace.folder import file_content
from kernelexec.workspace.names import AnyPath
from kernelexec_kernel.text import BoundedText

logger = logging.getLogger(__name__)

_ALL_GONE = "Its variables and files are gone; the session goes on in a new sandbox, with the seeds applied again."
_RESTARTED = "The kernel was restarted: its variables are gone, and the seeds are applied again."


class VendorSession(SessionBackend):
    def __init__(self, session_id: str, driver: Driver, options: VendorOptions) -> None:
        self._id, self._driver, self._options = session_id, driver, options
        self._guest: Guest | None = None
        self._javascript: VendorSandbox | None = None
        """This is used only where each language needs a sandbox of its own."""
        self._run: CellRun | None = None
        self._seeds = SessionSeeds()
        self._report = Report()
        self._count = 0
        self._last_used = datetime.now(UTC)

    def info(self) -> SessionInfo:
        return SessionInfo(
            session_id=self._id,
            status="busy" if self._run else "idle" if self._guest or self._javascript else "stopped",
            execution_count=self._count,
            last_used=self._last_used,
        )

    async def run(self, execution: Execution) -> ExecutionResult:
        cell = execution.cell
        timeout = cell.options.timeout or cell.default_timeout or self._options.timeout
        max_output = self._options.max_output
        if cell.options.atomic:
            refuse("atomic=True")
        if cell.options.table_rows:
            refuse("table_rows")
        if timeout > (longest := self._driver.max_timeout):
            raise UnsupportedError(f"{self._driver.vendor} allows a timeout of at most {longest:g} s, not {timeout:g}")
        run = self._run = CellRun(execution, timeout, max_output)
        try:
            await self.offer_seeds(execution.seeds)
            answer = await (self._run_python if cell.language.name == PYTHON else self._run_javascript)(run, timeout)
        finally:
            self._run = None
        result = build_result(
            answer,
            run.transcript,
            timeout=timeout,
            max_output=max_output,
            background=BoundedText(max_output),
            files=run.files,
            notices=self._report.notices,
            state=self._report.state,
            execution_count=self._count,
            session_id=self._id,
        )
        self._report.close(execution, self._count)
        return result

    async def _run_python(self, run: CellRun, timeout: float) -> Answer[GuestReply]:
        cell = run.cell
        settings = {"code": cell.code, "env": cell.options.env or {}, "timeout": timeout, "number": self._count + 1}
        settings["max_output"] = self._options.max_output
        await self._ask("prepare", timeout, cell=settings, files=_check_files(cell.input_files))
        assert self._guest is not None
        self._count += 1
        answer = await run.perform(self._guest)
        if run.sandbox_is_lost:
            await self._lose_sandbox(_how_lost(answer))
        elif not self._guest.is_loaded:
            self._lose_variables(_RESTARTED)
        return answer

    async def _run_javascript(self, run: CellRun, timeout: float) -> Answer[GuestReply]:
        env, files = (self._options.env or {}) | (run.cell.options.env or {}), _check_files(run.cell.input_files)
        for seed in self._seeds.unsent(JAVASCRIPT):
            self._seeds.mark_sent(JAVASCRIPT, seed)
            self._report.add(Notice("seeds", f"The seeded variable `{seed.name}` is not available in javascript."))
        if self._driver.has_sandbox_per_language:
            return await self._run_in_own_sandbox(run, env, files)
        await self._ask("watch_files", timeout, files=files)
        assert self._guest is not None
        self._count += 1
        answer = await run.perform_javascript(self._guest.sandbox, env, {})
        await (self._lose_sandbox(_how_lost(answer)) if run.sandbox_is_lost else run.report_files(self._guest))
        return answer

    async def _run_in_own_sandbox(
        self, run: CellRun, env: dict[str, str], files: dict[str, bytes]
    ) -> Answer[GuestReply]:
        vendor, self._last_used = self._driver.vendor, datetime.now(UTC)
        if env:
            raise UnsupportedError(f"{vendor} cannot give JavaScript environment variables, so leave out env")
        if self._javascript is None:
            self._javascript = await self._create(JAVASCRIPT)
            self._report.add(
                Notice("files", "JavaScript runs in a sandbox of its own, which does not have Python's files.")
            )
        self._count += 1
        answer = await run.perform_javascript(self._javascript, {}, files)
        if run.sandbox_is_lost:
            sandbox, self._javascript = self._javascript, None
            self._report.lost(f"The {vendor} sandbox for JavaScript {_how_lost(answer)}, with its variables and files.")
            await _delete(sandbox)
        return answer

    def interrupt(self) -> bool:
        if self._run is None:
            return False
        self._run.interrupt()
        return True

    async def offer_seeds(self, seeds: Mapping[str, Seed]) -> None:
        await self._seeds.offer(seeds)

    async def set_variable(self, name: str, value: object, language: str) -> None:
        _require_python(language)
        await self._ask("store", given={name: value})

    async def get_variable(self, name: str, language: str) -> object:
        _require_python(language)
        reply = await self._ask("get_variable", name=name, most=self._driver.max_transfer)
        if reply.missing:
            raise VariableNotFoundError(f"The session has no variable {name!r}{self._loss()}")
        if reply.refusal:
            raise VariableError(f"The value of {name!r} cannot be read: {reply.refusal}")
        return await offload(unpack_data, name, io.BytesIO(self._content(reply, f"The value of {name!r}")))

    async def variables(self, language: str) -> list[VariableInfo]:
        _require_python(language)
        reply = await self._ask("variables")
        if reply.refusal:
            raise KernelError(f"The kernel could not answer: {reply.refusal}")
        return reply.variables

    async def write_file(self, path: AnyPath, content: bytes | str) -> None:
        await self._ask("store", files=_check_files({path: content}))

    async def read_file(self, path: AnyPath) -> bytes:
        reply = await self._ask("read_file", path=_relative(path), most=self._driver.max_transfer)
        if reply.missing:
            raise WorkspaceFileNotFoundError(f"The workspace has no file {names.quote(path)}{self._loss()}")
        if reply.refusal:
            raise WorkspaceError(f"Cannot read {names.quote(path)}: {reply.refusal}.")
        return self._content(reply, f"The file {names.quote(path)}")

    async def list_files(self) -> list[FileInfo]:
        files = (await self._ask("list_files")).files
        return [FileInfo(path=file.path, size=file.size, mime_type=names.mime_type(file.path)) for file in files]

    async def delete_sandboxes(self) -> None:
        sandboxes = (self._guest.sandbox if self._guest else None, self._javascript)
        self._guest = self._javascript = None
        for each in sandboxes:
            await _delete(each)

    async def _ask(self, action: str, busy_seconds: float = 0, **fields: Any) -> GuestReply:
        """Sends a request that runs no cell, and so is safe to repeat."""
        self._last_used = datetime.now(UTC)
        if self._guest and self._guest.is_loaded:
            try:
                return await self._send(self._guest, action, busy_seconds, **fields)
            except NoReplyError:
                self._lose_variables(_RESTARTED)
            except SandboxGoneError:
                await self._lose_sandbox("expired or was deleted")
        if self._guest:
            try:
                return await self._send(self._guest, action, busy_seconds, **fields)
            except (NoReplyError, SandboxGoneError):
                await self._lose_sandbox("expired or stopped answering")
        self._guest = Guest(self._driver, await self._create(PYTHON))
        return await self._send(self._guest, action, busy_seconds, **fields)

    async def _create(self, language: str) -> VendorSandbox:
        try:
            return await self._driver.create(language)
        except KernelError as error:
            raise KernelStartError(str(error)) from error

    async def _send(
        self, guest: Guest, action: str, busy_seconds: float, given: Mapping[str, object] | None = None, **fields: Any
    ) -> GuestReply:
        """Sends the seeds that the sandbox lacks along with the request."""
        seeds = self._seeds.unsent(PYTHON)
        packed = [(seed.name, await offload(pack_for_kernel, seed.name, seed.value)) for seed in seeds]
        for seed, (_, content) in zip(seeds, packed, strict=True):
            if len(content) > self._driver.max_transfer:
                self._seeds.withdraw(seed)  # The request is refused below. Later ones need not be.
        packed += [(name, await offload(pack_for_kernel, name, value)) for name, value in (given or {}).items()]
        request = {"action": action, "values": packed, "in_ipython": isinstance(guest.sandbox, IPythonSandbox)}
        if not guest.is_loaded:
            request["env"] = self._options.env or {}
        await guest.sandbox.keep_alive(max(busy_seconds, REQUEST_SECONDS))
        reply, _ = await guest.ask(request | fields)
        for seed in seeds:
            if seed.name == reply.refused_value:
                self._seeds.withdraw(seed)
                break
            self._seeds.mark_sent(PYTHON, seed)
        if reply.refused_value:
            raise VariableError(f"The value of {reply.refused_value!r} cannot be sent: {reply.refusal}")
        if reply.refused_file:
            raise WorkspaceError(f"Cannot write {names.quote(reply.refused_file)}: {reply.refusal}.")
        return reply

    async def _lose_sandbox(self, what_happened: str) -> None:
        self._lose_variables(f"The {self._driver.vendor} sandbox {what_happened}. {_ALL_GONE}")
        guest, self._guest = self._guest, None
        await _delete(guest.sandbox if guest else None)

    def _lose_variables(self, notice: str) -> None:
        self._seeds.sent.clear()
        self._report.lost(notice)

    def _loss(self) -> str:
        """Ends a sentence about something that is missing."""
        return f". {self._report.texts[-1]}" if self._report.state == "lost" else "."

    def _content(self, reply: GuestReply, subject: str) -> bytes:
        if reply.content is None:
            raise LimitError(
                f"{subject} is past the limit on {self._driver.vendor}, {self._driver.max_transfer:,} bytes."
            )
        return reply.content


def _check_files(files: Mapping[Any, bytes | str]) -> dict[str, bytes]:
    return {_relative(path): file_content(path, content) for path, content in files.items()}


def _relative(path: AnyPath) -> str:
    return "/".join(names.split(path, names.WORKSPACE_PATHS))


def _require_python(language: str) -> None:
    if language != PYTHON:
        raise UnsupportedError(f"In a vendor's sandbox only Python's variables can be read and set, not {language}'s")


def _how_lost(answer: Answer[GuestReply]) -> str:
    return "was deleted to stop the cell" if answer.stop_reason else "expired or was deleted"


async def _delete(sandbox: VendorSandbox | None) -> None:
    """Deletes a sandbox. A failure is only logged, since raising it would cost a one-off call its result."""
    if sandbox:
        try:
            await sandbox.delete()
        except SandboxGoneError:
            pass
        except KernelError as error:
            logger.warning("The sandbox %s is left until it expires. %s", sandbox.name, error)


class _VendorLanguages:
    def get(self, language: str) -> Language:
        if (name := canonical(language)) not in self.names():
            supported = ", ".join(self.names())
            raise UnsupportedLanguageError(f"This executor cannot run {language!r}. Supported: {supported}.")
        return Language(name, name, holds=lambda value: name == PYTHON)

    def names(self) -> list[str]:
        return [PYTHON, JAVASCRIPT]


class VendorPool(ServicePool[VendorSession]):
    options: VendorOptions
    takes_parts = False

    def __init__(self, driver: Driver, options: VendorOptions) -> None:
        super().__init__(options.on_audit)
        self.options = options
        self.languages = _VendorLanguages()
        self._driver = driver
        self._deletions: set[asyncio.Task[bool]] = set()
        self._closing = asyncio.Lock()

    def _make_session(self, session_id: str) -> VendorSession:
        return VendorSession(session_id, self._driver, self.options)

    async def describe(self) -> list[SessionInfo]:
        return [session.info() for session in self.open_sessions.values()]

    async def release(self, target: Target) -> None:
        await self.delete(target)

    async def delete(self, target: Target) -> bool:
        return await background.start(self._delete(target.session_id), self._deletions)

    async def close(self) -> None:
        async with self._closing:
            await asyncio.gather(*self._deletions, *map(self._delete, self.open_sessions))
            await self._driver.close()

    async def _delete(self, session_id: str) -> bool:
        self.jobs.forget(session_id)
        session = await self.forget(session_id)
        if session:
            await session.delete_sandboxes()
        return session is not None
