"""One session: its kernel, its workspace and what it knows of both. The pool lets in one call at a time."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Protocol

from kernelexec.background import offload
from kernelexec.client import messages, outcome, transfer
from kernelexec.client.kernel import Answer, Kernel
from kernelexec.client.transcript import Transcript
from kernelexec.errors import KernelError, OptionError, PackageError, VariableError, VariableNotFoundError
from kernelexec.launchers.base import Provisioner
from kernelexec.models import ExecutionResult, VariableInfo
from kernelexec.models.results import State
from kernelexec.options import Options
from kernelexec.packages.installer import Installer, Wheelhouse
from kernelexec.sessions.cell import Cell
from kernelexec.sessions.files import SessionFiles
from kernelexec.sessions.seeds import Seed, SeedBook
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message

# A cell's timeout may be far shorter than a large value needs.
_LEAST_TRANSFER_SECONDS = 120
_WHAT_IS_LEFT = "Variables and imports are gone; the workspace's files and any seeded variables are still there."


class Supplier(Protocol):
    """What a session needs from its pool."""

    options: Options
    provisioner: Provisioner
    wheelhouse: Wheelhouse

    async def acquire_kernel(self, session: "SessionCore") -> Kernel: ...
    def release_kernel(self, session: "SessionCore") -> None: ...
    def open_files(self, session: "SessionCore") -> SessionFiles: ...


class SessionCore:
    def __init__(self, session_id: str, supplier: Supplier) -> None:
        self.session_id = session_id
        self.execution_count = 0
        self.directory = supplier.options.working_directory
        self.files: SessionFiles | None = None
        self.kernel: Kernel | None = None
        self._supplier = supplier
        self._options = supplier.options
        self._worker = supplier.provisioner.python_worker
        self._seeds = SeedBook()
        self._installer = Installer(supplier.wheelhouse, self._worker)
        self._cell: Cell | None = None
        self._running: Kernel | None = None
        self._notices: list[str] = []
        self._state: State = "kept"

    def use_directory(self, directory: Path) -> None:
        if self.files is None:
            self._supplier.provisioner.check_directory(directory)
            self.directory = directory
        elif directory.resolve() != self.files.site.workspace.resolve():
            raise OptionError(f"Session {self.session_id!r} already has a workspace, and cannot move to {directory}")

    def workspace(self) -> SessionFiles:
        if self.files is None:
            self.files = self._supplier.open_files(self)
        return self.files

    async def run(self, cell: Cell) -> ExecutionResult:
        timeout = cell.timeout or self._options.timeout
        transcript = Transcript(self._options.max_output, cell.on_event)
        self._cell = cell
        try:
            await self.offer(cell.seeds)
            answer = await self._ask(lambda kernel: self._execute(kernel, cell, timeout, transcript), cell.seeds)
        finally:
            self._cell = None
        changes = await self.workspace().changes() if answer.reply.started else None
        result = outcome.build_result(
            answer,
            transcript,
            timeout=timeout,
            max_output=self._options.max_output,
            background=self.kernel.take_background() if self.kernel else BoundedText(1),
            files=changes.files if changes else [],
            notices=self._notices + (changes.notices if changes else []),
            state=self._state,
            execution_count=self.execution_count,
            session_id=self.session_id,
        )
        if not cell.abandoned:  # Otherwise the next result has to tell.
            self._notices, self._state = [], "kept"
        return result

    def interrupt(self, only: Cell | None = None) -> bool:
        """Stops the call in progress, or with `only` just that one. Returns whether there was any."""
        if only and only is not self._cell:
            return False
        was_fetching = self._installer.interrupt()
        if self._cell is None:
            return was_fetching
        self._cell.stop_requested = True
        if self._running:
            self._running.stop("interrupted")
        return True

    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        """Takes seeds, which reach the kernel before its next request."""
        if any(seed.digest is None for seed in seeds.values()):
            await offload(lambda: [seed.compute_digest() for seed in seeds.values()])
        self._seeds.offer(seeds)

    async def install(self, requirements: list[str]) -> None:
        self._require_installed(await self._ask(lambda kernel: self._installer.install(kernel, requirements)))

    async def set_variable(self, name: str, value: object) -> None:
        answer = await self._ask(lambda kernel: self._send_value(kernel, name, value))
        _require_success(answer, f"The value of {name!r} cannot be sent")

    async def get_variable(self, name: str) -> object:
        allow_pickle = self._supplier.provisioner.is_trusted
        found: list[object] = []

        async def fetch(kernel: Kernel) -> Answer:
            async with transfer.parcel(kernel) as parcel:
                request = {"type": "get_variable", "name": name, "path": parcel.path_inside}
                answer = await self._request(kernel, request | {"allow_pickle": allow_pickle})
                if not (_fault(answer) or answer.reply.missing):
                    found.append(await offload(parcel.unpack, name, allow_pickle=allow_pickle))
                return answer

        _require_success(await self._ask(fetch), f"The value of {name!r} cannot be read")
        if not found:
            raise VariableNotFoundError(f"Session {self.session_id!r} has no variable {name!r}")
        return found[0]

    async def variables(self) -> list[VariableInfo]:
        return (await self.query({"type": "variables"})).variables

    async def query(self, request: Message) -> messages.Reply:
        """Asks the Python worker something that changes nothing."""
        answer = await self._ask(lambda kernel: self._request(kernel, request))
        if fault := _fault(answer):
            raise KernelError(f"The kernel could not answer: {fault}")
        return answer.reply

    async def restart(self) -> None:
        await self._stop_kernel()
        self._notices.append(f"The session was restarted. {_WHAT_IS_LEFT}")
        await self._prepare({})

    async def put_away(self, reason: str) -> None:
        if self.kernel:
            await self._stop_kernel()
            self.report_loss(f"The session was evicted {reason}, and now has a fresh kernel. {_WHAT_IS_LEFT}")

    async def close(self) -> None:
        await self._stop_kernel()
        if self.files:
            await self.files.remove()

    def report_loss(self, notice: str) -> None:
        self._seeds.sent.clear()
        self._state = "lost"
        if notice not in self._notices:
            self._notices.append(notice)

    async def _ask(
        self, ask: Callable[[Kernel], Awaitable[Answer]], new_seeds: Mapping[str, Seed] | None = None
    ) -> Answer:
        """Asks a ready kernel. If its worker turns out to have died while idle, nothing ran, so a new one is asked."""
        for _ in range(2):
            answer = await ask(await self._prepare(new_seeds or {}))
            self._notice_death(answer)
            if not _died_while_idle(answer):
                break
        return answer

    async def _prepare(self, new_seeds: Mapping[str, Seed]) -> Kernel:
        """A live kernel that has all of the seeds."""
        for _ in range(3):
            if self.kernel and not self.kernel.is_alive:
                if self._worker in self.kernel.workers:
                    self.report_loss(f"The kernel {self.kernel.failure} and was restarted. {_WHAT_IS_LEFT}")
                await self._stop_kernel()
            if self.kernel is None:
                self.kernel = await self._supplier.acquire_kernel(self)
            await self.kernel.start_worker(self._worker)
            if self._installer.lacks_preset:
                self._require_installed(await self._installer.install_preset(self.kernel))
            if await self._send_seeds(self.kernel, new_seeds):
                return self.kernel
        raise KernelError("The kernel keeps dying before it can run anything")

    async def _send_seeds(self, kernel: Kernel, new_seeds: Mapping[str, Seed]) -> bool:
        """Whether the worker is still there afterwards."""
        for seed in self._seeds.unsent():
            try:
                answer = await self._send_value(kernel, seed.name, seed.value)
                self._notice_death(answer)
                if _died_while_idle(answer):
                    return False
                _require_success(answer, f"The value of {seed.name!r} cannot be sent")
                self._seeds.sent[seed.name] = seed.digest
            except VariableError as error:
                self._seeds.withdraw(seed)
                if seed.name in new_seeds:
                    raise
                self._notices.append(str(error))
                if self._worker not in kernel.workers:
                    return False
        return True

    async def _execute(self, kernel: Kernel, cell: Cell, timeout: float, transcript: Transcript) -> Answer:
        if cell.input_files:
            await self.workspace().write_all(cell.input_files)
        await self.workspace().begin_cell()
        if cell.stop_requested:
            return Answer(messages.Reply(), 0.0, "interrupted")
        request = {"type": "execute", "code": cell.code, "number": self.execution_count + 1, "env": cell.env}
        self._running = kernel
        try:
            answer = await kernel.request(request | {"worker": self._worker}, timeout, transcript.receive)
        finally:
            self._running = None
        self.execution_count += answer.reply.started
        return answer

    async def _send_value(self, kernel: Kernel, name: str, value: object) -> Answer:
        async with transfer.parcel(kernel) as parcel:
            await offload(parcel.pack, name, value)
            return await self._request(kernel, {"type": "set_variable", "name": name, "path": parcel.path_inside})

    async def _request(self, kernel: Kernel, request: Message) -> Answer:
        timeout = max(self._options.timeout, _LEAST_TRANSFER_SECONDS)
        return await kernel.request(request | {"worker": self._worker}, timeout)

    def _require_installed(self, answer: Answer) -> None:
        if fault := _fault(answer):
            raise PackageError(f"The packages could not be installed: {fault[:2000]}")
        self._notices += answer.reply.notices

    def _notice_death(self, answer: Answer) -> None:
        if answer.reply.died is None:
            return
        if answer.stop_reason in ("timeout", "interrupted") and not answer.failure:
            cause = "The code ignored the interrupt, so the kernel was killed and restarted."
        else:
            when = "" if answer.reply.started else " while idle"
            cause = f"The kernel {outcome.describe_death(answer)}{when} and was restarted."
        self.report_loss(f"{cause} {_WHAT_IS_LEFT}")

    async def _stop_kernel(self) -> None:
        kernel, self.kernel = self.kernel, None
        self._seeds.sent.clear()
        if kernel:
            await kernel.close()
            self._supplier.release_kernel(self)


def _died_while_idle(answer: Answer) -> bool:
    return answer.reply.died is not None and not answer.reply.started and not answer.stop_reason


def _fault(answer: Answer) -> str | None:
    reply = answer.reply
    if answer.stop_reason:
        return "it needs more memory than the limit" if answer.stop_reason == "out_of_memory" else "it took too long"
    if reply.died is not None:
        return f"the kernel {outcome.describe_death(answer)}"
    return f"{reply.error.name}: {reply.error.value}" if reply.error else reply.refusal


def _require_success(answer: Answer, problem: str) -> None:
    if fault := _fault(answer):
        raise VariableError(f"{problem}: {fault[:2000]}")
