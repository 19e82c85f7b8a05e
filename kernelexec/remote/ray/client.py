"""Carries the calls of `remote/rpc.py` from a driver to the hosts on a Ray cluster."""

import asyncio
import atexit
import copy
import functools
import time
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from ray.exceptions import ActorDiedError, RayError

from kernelexec import background
from kernelexec.backends.base import Forks, close_all
from kernelexec.backends.cell import Cell
from kernelexec.backends.seeds import Seed
from kernelexec.backends.tool_calls import ToolCalls
from kernelexec.background import offload
from kernelexec.errors import KernelError, SessionExistsError
from kernelexec.kernel.languages import PYTHON, Language, canonical
from kernelexec.models import ErrorInfo, Event, ExecutionResult, SessionInfo
from kernelexec.models.jobs import ToolAnswer, ToolCall
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.operations.base import Access
from kernelexec.remote.ray.cluster import Cluster, HostConnection, HostLost
from kernelexec.remote.ray.messages import SILENCE_SECONDS, CellRequest, HostInfo
from kernelexec.remote.ray.options import RayOptions
from kernelexec.remote.ray.registry import node_loss
from kernelexec.remote.ray.routing import Router
from kernelexec.remote.ray.seeds import SeedPacker
from kernelexec.remote.rpc import EncodedOperation, Offers, PendingCall, RpcPool, RpcSession, describe_tools

T = TypeVar("T")
_CLOSE_SECONDS = 10
_MOST_FORKS_AT_ONCE = 256

# Again, since the latest runs first: Ray has just registered its own shutdown.
atexit.register(close_all)


class RaySession(RpcSession):
    """One session on the cluster, as its driver sees it."""

    def __init__(self, cluster: Cluster, seeds: SeedPacker, session_id: str, *, durable: bool) -> None:
        super().__init__(session_id, durable=durable)
        self.router = Router(cluster, session_id, durable=durable)
        self._cluster = cluster
        self._seeds = seeds
        self._compared_with: HostConnection | None = None

    async def fork(self, forks: Forks) -> None:
        """Makes forks on the session's own node, where they can share its memory, and the rest on other nodes."""
        found = await asyncio.gather(*(Router(self._cluster, each).inquire("exists") for each in forks.session_ids))
        for session_id, exists in zip(forks.session_ids, found, strict=True):
            if exists or session_id == self.session_id:
                raise SessionExistsError(f"There is already a session {session_id!r}")
        await self.offer({})  # This gives a hibernated session a host, and keeps it there.
        source, pieces = await self.router.find(), None
        waiting, made = list(forks.session_ids), list[str]()
        try:
            while waiting:
                host, tickets = await self._place_some(waiting, source)
                batch = forks.model_copy(update={"session_ids": waiting[: len(tickets)]})
                if host is source:
                    await self.router.call("fork", batch, tickets)
                elif pieces is None:
                    pieces = await self.router.call("export", forks.at)
                    continue  # That may have taken longer than a host waits for a session that it has admitted.
                else:
                    await Router(self._cluster, waiting[0]).call("fork_from", pieces, batch, tickets)
                made += batch.session_ids
                del waiting[: len(tickets)]
        except BaseException:
            await asyncio.gather(
                *(Router(self._cluster, each).inquire("delete") for each in made), return_exceptions=True
            )
            raise

    async def _place_some(self, session_ids: list[str], source: HostConnection) -> tuple[HostConnection, list[int]]:
        """Places the first of the sessions and those that follow it to the same host. Returns it, and their tickets."""
        first, ticket = await self._cluster.place(session_ids[0], beside=source.name)
        tickets = [ticket]
        for session_id in session_ids[1:_MOST_FORKS_AT_ONCE]:
            host, ticket = await self._cluster.place(session_id, beside=first.name)
            if host is not first:
                break
            tickets.append(ticket)
        return first, tickets

    async def _send_cell(
        self, call: PendingCall, cell: Cell, files: dict[str, bytes], offers: Offers
    ) -> ExecutionResult:
        options = self._cluster.options
        request = CellRequest(
            cell.code,
            cell.language.name,
            cell.options,
            files,
            cell.on_event is not None,
            cell.stop_requested,
            cell.abandoned,
            cell.default_timeout or options.timeout,
            describe_tools({**options.tools, **cell.tools}),
            cell.table_data,
        )
        tools, began = ToolCalls(options.tools, cell), time.monotonic()

        def receive(event: Event | ToolCall) -> None:
            if isinstance(event, ToolCall):
                tools.serve(event, functools.partial(self._send_answer, call))
            elif cell.on_event:
                cell.on_event(event)

        try:
            result = await self.router.call(
                "run", request, offers, pending=call, on_event=receive, is_large=bool(files)
            )
        except HostLost:
            self.router.loss_was_told = not cell.abandoned
            return self._node_lost(time.monotonic() - began)
        finally:
            tools.abandon()
        return self._with_notice_of_options(result)

    async def _send_operation(self, call: PendingCall, operation: Operation[T], encoded: EncodedOperation) -> T:
        is_large, needs_room = encoded.content is not None, operation.needs_kernel or operation.access != "at_once"
        result = await self.router.call("perform", encoded, pending=call, is_large=is_large, needs_room=needs_room)
        return await offload(operation.decode_result, result)

    async def _send_seeds(self, offers: Offers) -> None:
        await self.router.call("offer", offers)

    async def _send_stop(self, call: PendingCall) -> bool:
        host = self.router.host
        return host is not None and await host.ask("stop", call.id, bool(call.cell and call.cell.abandoned))

    async def _pack_seed(self, seed: Seed) -> object:
        await self._cluster.join()
        return await self._seeds.pack(seed)

    async def _send_answer(self, call: PendingCall, answer: ToolAnswer) -> None:
        if host := self.router.host:
            await host.ask("answer", call.id, answer, is_large=True)

    def _node_lost(self, seconds: float) -> ExecutionResult:
        reason = "The cell's node was lost. The cell may have run in part, and is not run again."
        return ExecutionResult(
            status="crashed",
            exit_code=137,
            state="lost",
            errors=reason,
            error=ErrorInfo(name="NodeLost", value=reason, traceback=reason),
            notices=[node_loss(self.router.host.setup if self.router.host else self._cluster.setup)],
            execution_time=seconds,
            session_id=self.session_id,
        )

    def _with_notice_of_options(self, result: ExecutionResult) -> ExecutionResult:
        host, compared, self._compared_with = self.router.host, self._compared_with, self.router.host
        if host is None or host is compared or not (differences := host.setup.differences(self._cluster.setup)):
            return result
        notice = f"This session was started by an executor with other options, and keeps its {', '.join(differences)}."
        return result.model_copy(update={"notices": [*result.notices, notice]})


class _Languages:
    """The languages that a node can run. Its methods block, so the pool's thread must not call them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found = {PYTHON: Language(PYTHON, worker="")}
        self._names: list[str] = []

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name not in self._found:
            found, family = background.submit(_ask_any_host(self._cluster, "language", name)).result()
            self._found[name] = Language(found, worker="", family=family)
        return self._found[name]

    def names(self) -> list[str]:
        self._names = self._names or background.submit(_ask_any_host(self._cluster, "language_names")).result()
        return list(self._names)


class RayPool(RpcPool[RaySession]):
    """One namespace's sessions on one cluster."""

    options: RayOptions

    def __init__(self, address: str | None, options: RayOptions) -> None:
        super().__init__(options.on_audit, options.tools, options.timeout, options.secrets)
        self.options = options
        self._cluster = Cluster(address, options)
        self._seeds = SeedPacker()
        self.languages = _Languages(self._cluster)

    def environment(self) -> ExecutionEnvironment:
        found: ExecutionEnvironment = background.submit(_ask_any_host(self._cluster, "environment")).result()
        return found

    def _make_session(self, session_id: str, *, durable: bool) -> RaySession:
        session = RaySession(self._cluster, self._seeds, session_id, durable=durable)
        session.router.on_audit = lambda event: self.auditor.is_on and self.auditor.emit(event)
        return session

    async def use(
        self,
        session_id: str,
        work: Callable[[RaySession], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
        cell: Cell | None = None,
        access: Access = "in_turn",
    ) -> T:
        async def in_directory(session: RaySession) -> T:
            if access in ("in_turn", "barrier") or directory:  # Otherwise a running call may still need its own.
                session.router.directory = directory
            return await work(session)

        return await super().use(session_id, in_directory, durable=durable, cell=cell, access=access)

    async def _interrupt_on_server(self, session_id: str) -> bool:
        return bool(await self._router(session_id).inquire("interrupt"))

    async def exists(self, session_id: str) -> bool:
        return bool(await self._router(session_id).inquire("exists"))

    async def describe(self) -> list[SessionInfo]:
        saved = await _ask_any_host(self._cluster, "saved_sessions") if self.options.state_dir else []
        live = await asyncio.gather(*map(_sessions_on, await self._cluster.hosts()))
        return list({info.session_id: info for infos in (saved, *live) for info in infos}.values())

    async def warm_up(self) -> None:
        for fault in await asyncio.gather(*(host.ask("warm_up") for host in await self._cluster.prepare())):
            if fault:
                raise fault.to_error()

    async def _fork_on_server(self, source_id: str, forks: Forks) -> None:
        await self.use(source_id, lambda session: session.fork(forks), access="barrier")

    async def hibernate(self, session_id: str) -> list[str]:
        return list(
            await self.use(session_id, lambda session: session.router.call("hibernate", needs_room=False)) or ()
        )

    async def _release_on_server(self, session_id: str) -> None:
        if self.options.state_dir:
            await self._interrupt_own_call(session_id)
            await self.use(session_id, lambda session: session.router.call("release", needs_room=False))
        else:
            await self.use_last(session_id, lambda session: session.router.inquire("release"))

    async def delete(self, session_id: str) -> bool:
        async def delete(session: RaySession) -> bool:
            # A host deletes a one-off session with its cell.
            return not session.router.durable or bool(await session.router.inquire("delete"))

        return await self.use_last(session_id, delete)

    async def close(self) -> None:
        await self._stop_calls(_CLOSE_SECONDS)
        self._cluster.close()

    def _router(self, session_id: str) -> Router:
        """Returns a router for a request that does not wait for the session's turn, and must not disturb the running
        call.
        """
        entry = self._entries.get(session_id)
        return copy.copy(entry.session.router) if entry else Router(self._cluster, session_id)


async def _ask_any_host(cluster: Cluster, handler: str, *arguments: object) -> Any:
    return await Router(cluster, uuid.uuid4().hex, durable=False).inquire(handler, *arguments)


async def _sessions_on(host: HostInfo) -> list[SessionInfo]:
    """Lists a host's sessions without a `HostConnection`, which would keep another executor's host from ending."""
    try:
        return list(await asyncio.wait_for(host.actor.sessions.remote(), SILENCE_SECONDS))
    except ActorDiedError:
        return []
    except (RayError, TimeoutError) as error:
        raise KernelError(f"Ray node {host.node_id[:8]} did not list its sessions: {error!r}") from error
