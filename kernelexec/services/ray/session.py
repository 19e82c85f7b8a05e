"""One session on the cluster, as its driver sees it."""

import asyncio
import contextlib
import io
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kernelexec import background, packing
from kernelexec.backend.cell import Cell, FilePath
from kernelexec.backend.interface import SessionBackend
from kernelexec.backend.seeds import Seed
from kernelexec.backend.service import interrupted_before_start
from kernelexec.background import offload
from kernelexec.errors import KernelError, KernelExecError, PackageError, SessionExistsError
from kernelexec.languages import Language
from kernelexec.models import ErrorInfo, Event, ExecutionResult, FileInfo, VariableInfo
from kernelexec.services.ray.cluster import Cluster
from kernelexec.services.ray.link import HostLost, Link
from kernelexec.services.ray.messages import CellOrder, MissingSeeds, SeedOffer, ToolAnswer, ToolCall
from kernelexec.services.ray.register import node_loss
from kernelexec.services.ray.route import Route, Withdrawn
from kernelexec.services.ray.seeds import Sender
from kernelexec.services.ray.tools import DriverTools
from kernelexec.workspace import names
from kernelexec.workspace.folder import file_content

if TYPE_CHECKING:
    from nbformat import NotebookNode

T = TypeVar("T")

_STOP_PAUSE = 0.02


class _Stoppable:
    """A cell or an installation in progress."""

    def __init__(self, route: Route, cell: Cell | None) -> None:
        self.id = secrets.token_hex(12)
        self.cell = cell
        self.stopped: asyncio.Future[None] = background.get_loop().create_future()
        self._route = route
        self._stopping: asyncio.Task[None] | None = None
        if cell and cell.stop_requested:
            self.stopped.set_result(None)

    def stop(self) -> None:
        if self.cell:
            self.cell.stop_requested = True
        if not self.stopped.done():
            self.stopped.set_result(None)
        self.end()
        self._stopping = background.start(self._tell_host())

    def end(self) -> None:
        if self._stopping:
            self._stopping.cancel()

    async def _tell_host(self) -> None:
        """Goes on until the host has the call, which this may overtake on the way."""
        abandoned = bool(self.cell and self.cell.abandoned)
        with contextlib.suppress(HostLost, KernelExecError):  # The call meets the same trouble, and reports it.
            while not ((link := self._route.link) and await link.ask("stop", self.id, abandoned)):
                await asyncio.sleep(_STOP_PAUSE)


class RaySession(SessionBackend):
    def __init__(self, cluster: Cluster, seeds: Sender, session_id: str, *, durable: bool) -> None:
        self.route = Route(cluster, session_id, durable=durable)
        self._cluster = cluster
        self._seeds = seeds
        self._current: _Stoppable | None = None
        self._compared_with: Link | None = None

    async def run(self, cell: Cell) -> ExecutionResult:
        route, began = self.route, time.monotonic()
        with self._stoppable(cell) as call:
            files = await offload(_check_files, cell.input_files) if cell.input_files else {}
            try:
                result = await self._with_seeds(cell.seeds, lambda offers: self._execute(call, cell, files, offers))
            except Withdrawn:
                return interrupted_before_start(route.session_id)
            except HostLost:
                route.loss_was_told = not cell.abandoned
                return self._lost(time.monotonic() - began)
        return self._with_word_on_options(result)

    def interrupt(self, only: Cell | None = None) -> bool:
        if self._current is None or (only and only is not self._current.cell):
            return False
        self._current.stop()
        return True

    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        await self._with_seeds(seeds, lambda offers: self.route.ask("offer", offers, True))

    async def offer_if_it_exists(self, seeds: Mapping[str, Seed]) -> bool:
        if not seeds:
            return bool(await self.route.inquire("exists"))
        return bool(await self._with_seeds(seeds, lambda offers: self.route.inquire("offer", offers, False)))

    async def set_variable(self, name: str, value: object, language: Language) -> None:
        content = await offload(packing.pack_for_kernel, name, value)
        await self.route.ask("set_variable", name, content, language.name, is_large=True)

    async def get_variable(self, name: str, language: str) -> object:
        content = await self.route.ask("get_variable", name, language)
        return await offload(packing.unpack_data, name, io.BytesIO(content))

    async def variables(self, language: str) -> list[VariableInfo]:
        return list(await self.route.ask("forward", "variables", language))

    async def write_file(self, path: FilePath, content: bytes | str) -> None:
        await self.route.ask("forward", "write_file", _check_path(path), file_content(path, content), is_large=True)

    async def read_file(self, path: FilePath) -> bytes:
        return bytes(await self.route.ask("forward", "read_file", _check_path(path)))

    async def list_files(self) -> list[FileInfo]:
        return list(await self.route.ask("forward", "list_files"))

    async def describe(self, max_chars: int) -> str:
        return str(await self.route.ask("forward", "describe", max_chars))

    async def to_notebook(self) -> "NotebookNode":
        return cast("NotebookNode", await self.route.ask("forward", "to_notebook"))

    async def restart(self) -> None:
        await self.route.ask("forward", "restart")

    async def undo(self, steps: int) -> None:
        await self.route.ask("forward", "undo", steps)

    async def install(self, requirements: list[str]) -> None:
        with self._stoppable(None) as call:
            try:
                await self.route.call("install", lambda: (requirements,), call_id=call.id, stopped=call.stopped)
            except Withdrawn:
                raise PackageError("The installation was interrupted before it started") from None
            except HostLost:
                raise KernelError("The session's node was lost during the installation") from None

    async def fork(self, new_id: str) -> None:
        """On the same node, where the files and the variables are."""
        taken = SessionExistsError(f"There is already a session {new_id!r}")
        if new_id == self.route.session_id or await Route(self._cluster, new_id).inquire("exists"):
            raise taken
        await self.route.ask("offer", {}, True)  # A session that was put away gets a host, and keeps it.
        source = await self.route.find()
        link, ticket = await self._cluster.place(new_id, beside=source.name)
        if link is not source:
            raise taken
        await self.route.ask("fork", new_id, ticket)

    async def _execute(
        self, call: _Stoppable, cell: Cell, files: dict[str, bytes], offers: dict[str, SeedOffer]
    ) -> ExecutionResult:
        def arguments() -> tuple[object, ...]:
            order = CellOrder(
                cell.code,
                cell.language.name,
                cell.timeout or self._cluster.options.timeout,
                cell.atomic,
                files,
                cell.env,
                streams=cell.on_event is not None,
                stop_requested=cell.stop_requested,
                abandoned=cell.abandoned,
            )
            return order, offers

        async def reply(answer: ToolAnswer) -> None:
            with contextlib.suppress(HostLost, KernelExecError):  # The cell's own call reports it.
                if link := self.route.link:
                    await link.ask("answer", call.id, answer, is_large=True)

        def receive(item: Event | ToolCall) -> None:
            if isinstance(item, ToolCall):
                tools.start(item)
            elif cell.on_event:
                cell.on_event(item)

        tools = DriverTools(self._cluster.options.tools, cell, reply)
        try:
            result: ExecutionResult = await self.route.call(
                "run", arguments, call_id=call.id, on_news=receive, stopped=call.stopped, is_large=bool(files)
            )
        finally:
            tools.abandon()
        return result

    async def _with_seeds(self, seeds: Mapping[str, Seed], send: Callable[[dict[str, SeedOffer]], Awaitable[T]]) -> T:
        wanted = {name for name, seed in seeds.items() if seed.forced or not self.route.durable}
        while True:
            try:
                outcome = await send(await self._seeds.offers(seeds, wanted))
            except MissingSeeds as missing:
                wanted.update(missing.args)
            else:
                if outcome is not False:
                    for seed in seeds.values():
                        seed.forced = False
                return outcome

    @contextlib.contextmanager
    def _stoppable(self, cell: Cell | None) -> Iterator[_Stoppable]:
        call = self._current = _Stoppable(self.route, cell)
        try:
            yield call
        finally:
            self._current = None
            call.end()

    def _lost(self, seconds: float) -> ExecutionResult:
        reason = "The cell's node was lost. The cell may have run in part, and is not run again."
        return ExecutionResult(
            status="crashed",
            exit_code=137,
            state="lost",
            errors=reason,
            error=ErrorInfo(name="NodeLost", value=reason, traceback=reason),
            notices=[node_loss(self.route.link.setup if self.route.link else self._cluster.setup)],
            execution_time=seconds,
            session_id=self.route.session_id,
        )

    def _with_word_on_options(self, result: ExecutionResult) -> ExecutionResult:
        link, compared, self._compared_with = self.route.link, self._compared_with, self.route.link
        if link is None or link is compared or not (differences := link.setup.differences(self._cluster.setup)):
            return result
        notice = f"This session was started by an executor with other options, and keeps its {', '.join(differences)}."
        return result.model_copy(update={"notices": [*result.notices, notice]})


def _check_path(path: FilePath) -> str:
    names.split(path, names.ANY_ROOT)
    return os.fspath(path)


def _check_files(files: Mapping[Any, bytes | str]) -> dict[str, bytes]:
    return {_check_path(path): file_content(path, data) for path, data in files.items()}
