"""Carries the calls of `remote/rpc.py` from a driver to the hosts on a Ray cluster."""

import asyncio
import atexit
import copy
import time
import uuid
from typing import Any, TypeVar, cast

from ray.exceptions import ActorDiedError, RayError

from kernelexec import background
from kernelexec.backends.base import close_all
from kernelexec.backends.seeds import Offers, Seed
from kernelexec.backends.targets import Target
from kernelexec.background import offload
from kernelexec.errors import KernelError, SessionExistsError
from kernelexec.kernel.languages import PYTHON, Language, canonical
from kernelexec.models import ErrorInfo, ExecutionResult, SessionInfo
from kernelexec.models.jobs import ToolAnswer
from kernelexec.models.notices import Notice, as_fields, with_notice
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.operations.jobs import Submit
from kernelexec.operations.sessions import Delete, Exists, Fork, Hibernate, Release
from kernelexec.operations.state import Configure
from kernelexec.remote.messages import EncodedOperation
from kernelexec.remote.ray.cluster import Cluster, HostConnection, HostLost
from kernelexec.remote.ray.messages import SILENCE_SECONDS, HostInfo
from kernelexec.remote.ray.options import RayOptions
from kernelexec.remote.ray.registry import node_loss
from kernelexec.remote.ray.routing import Router
from kernelexec.remote.ray.seeds import SeedPacker
from kernelexec.remote.rpc import CLOSE_SECONDS, OnEvent, OutgoingCall, RpcPool, RpcSession

T = TypeVar("T")
_MOST_FORKS_AT_ONCE = 256
_ATTEMPTS = 5

# Again, since the latest runs first: Ray has just registered its own shutdown.
atexit.register(close_all)


class RaySession(RpcSession):
    """One session on the cluster, as its driver sees it."""

    def __init__(self, pool: "RayPool") -> None:
        super().__init__(pool)
        self._router = Router(pool.cluster)
        self._router.on_audit = lambda event: pool.auditor.is_on and pool.auditor.emit(event)
        self._cluster = pool.cluster
        self._seeds = pool.seeds
        self._compared_with: HostConnection | None = None

    async def _fork(self, call: OutgoingCall, fork: Fork) -> None:
        """Makes forks on the session's own node, where they can share its memory, and the rest on other nodes."""
        target = call.target
        found = await asyncio.gather(*(self._ask_about(each, Exists()) for each in fork.session_ids))
        for session_id, exists in zip(fork.session_ids, found, strict=True):
            if exists or session_id == target.session_id:
                raise SessionExistsError(f"There is already a session {session_id!r}")
        await self._send_operation(call, Configure())  # This gives a hibernated session a host, and keeps it there.
        source, pieces = await self._router.find(target), None
        waiting, made, beside, misses = list(fork.session_ids), list[str](), source, 0
        try:
            while waiting:
                host, tickets, next_host = await self._place_some(waiting, beside)
                batch = fork.model_copy(update={"session_ids": waiting[: len(tickets)]})
                if host is source:
                    is_made = await self._router.call(OutgoingCall(target), "fork", batch, tickets)
                else:
                    pieces = pieces or await self._router.call(OutgoingCall(target), "export", fork.at)
                    first = OutgoingCall(Target(waiting[0]))
                    is_made = await Router(self._cluster).call(first, "fork_from", pieces, batch, tickets)
                # An export, or the start of another node's host, can take longer than a host keeps a fork's place.
                if is_made:
                    made += batch.session_ids
                    waiting, beside, misses = waiting[len(tickets) :], next_host, 0
                elif (misses := misses + 1) == _ATTEMPTS:
                    raise KernelError("The Ray cluster is too busy to keep a place for the forks. Try again.")
        except BaseException:
            await asyncio.gather(*(self._ask_about(each, Delete()) for each in made), return_exceptions=True)
            raise

    async def _ask_about(self, session_id: str, operation: Operation[bool]) -> Any:
        return await Router(self._cluster).inquire(Target(session_id), "perform", await EncodedOperation.of(operation))

    async def _place_some(
        self, session_ids: list[str], beside: HostConnection
    ) -> tuple[HostConnection, list[int], HostConnection]:
        """Places the first of the sessions and those that follow it to the same host.

        Returns that host, their tickets, and the host that the next session should try.
        """
        first, ticket = await self._cluster.place(session_ids[0], beside=beside.name)
        tickets = [ticket]
        for session_id in session_ids[1:_MOST_FORKS_AT_ONCE]:
            host, ticket = await self._cluster.place(session_id, beside=first.name)
            if host is not first:
                return first, tickets, host
            tickets.append(ticket)
        return first, tickets, first

    async def _send_cell(
        self, call: OutgoingCall, request: Submit, offers: Offers, receive: OnEvent
    ) -> ExecutionResult:
        execution, began = call.execution, time.monotonic()
        assert execution
        streams = execution.cell.streams
        try:
            result = await self._router.call(
                call, "run", request, offers, streams, on_event=receive, is_large=bool(request.input_files)
            )
        except HostLost:
            self._router.loss_was_told = not execution.is_abandoned
            return self._node_lost(call.target.session_id, time.monotonic() - began)
        return self._with_notice_of_options(result)

    async def _send_operation(self, call: OutgoingCall, operation: Operation[T]) -> T:
        if isinstance(operation, Fork):
            await self._fork(call, operation)
            return cast(T, None)
        encoded, decode = await EncodedOperation.of(operation), operation.decode_result
        if isinstance(operation, Hibernate | Release) and self._cluster.options.state_dir:
            # Repeated on another host, it would hide that the session's latest work was lost with this one.
            result = await self._router.call(call, "perform", encoded, needs_room=False)
        elif operation.performer == "pool" and not operation.creates_session:
            # With a router of its own, it cannot disturb a call that is running or waiting for room.
            result = await copy.copy(self._router).inquire(call.target, "perform", encoded)
        else:
            needs_room = operation.needs_kernel or operation.access != "at_once"
            is_large = encoded.content is not None
            result = await self._router.call(call, "perform", encoded, is_large=is_large, needs_room=needs_room)
        return await offload(decode, result)

    async def _send_seeds(self, call: OutgoingCall, offers: Offers) -> bool:
        exists = await self._ask_about(call.target.session_id, Exists())  # Otherwise it would wait for room.
        return bool(exists and await self._router.call(call, "offer", offers))

    async def _send_stop(self, call: OutgoingCall) -> bool:
        host = self._router.host
        return host is not None and await host.ask(
            "stop", call.id, bool(call.execution and call.execution.is_abandoned)
        )

    async def _pack_seed(self, seed: Seed) -> object:
        await self._cluster.join()
        return await self._seeds.pack(seed)

    async def _send_answer(self, call: OutgoingCall, answer: ToolAnswer) -> None:
        if host := self._router.host:
            await host.ask("answer", call.id, answer, is_large=True)

    def _node_lost(self, session_id: str, seconds: float) -> ExecutionResult:
        reason = "The cell's node was lost. The cell may have run in part, and is not run again."
        return ExecutionResult(
            status="crashed",
            exit_code=137,
            state="lost",
            errors=reason,
            error=ErrorInfo(name="NodeLost", value=reason, traceback=reason),
            **as_fields(
                [Notice("lost", node_loss(self._router.host.setup if self._router.host else self._cluster.setup))]
            ),
            execution_time=seconds,
            session_id=session_id,
        )

    def _with_notice_of_options(self, result: ExecutionResult) -> ExecutionResult:
        host, compared, self._compared_with = self._router.host, self._compared_with, self._router.host
        if host is None or host is compared or not (differences := host.setup.differences(self._cluster.setup)):
            return result
        notice = f"This session was started by an executor with other options, and keeps its {', '.join(differences)}."
        return with_notice(result, "options", notice)


class _ClusterLanguages:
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
    sees_directories = True

    def __init__(self, address: str | None, options: RayOptions) -> None:
        super().__init__(options.on_audit, options.tools, options.timeout, options.secrets)
        self.options = options
        self.cluster = Cluster(address, options)
        self.seeds = SeedPacker()
        self.languages = _ClusterLanguages(self.cluster)

    def environment(self) -> ExecutionEnvironment:
        found: ExecutionEnvironment = background.submit(_ask_any_host(self.cluster, "environment")).result()
        return found

    async def describe(self) -> list[SessionInfo]:
        saved = await _ask_any_host(self.cluster, "saved_sessions") if self.options.state_dir else []
        live = await asyncio.gather(*map(_sessions_on, await self.cluster.hosts()))
        return list({info.session_id: info for infos in (saved, *live) for info in infos}.values())

    async def warm_up(self) -> None:
        for fault in await asyncio.gather(*(host.ask("warm_up") for host in await self.cluster.prepare())):
            if fault:
                raise fault.to_error()

    async def close(self) -> None:
        await self._stop_calls(CLOSE_SECONDS)
        self.cluster.close()

    def _make_session(self, session_id: str) -> RaySession:
        return RaySession(self)

    async def _has_state_dir(self) -> bool:
        return self.options.state_dir is not None


async def _ask_any_host(cluster: Cluster, handler: str, *arguments: object) -> Any:
    return await Router(cluster).inquire(Target(uuid.uuid4().hex, is_one_off=True), handler, *arguments)


async def _sessions_on(host: HostInfo) -> list[SessionInfo]:
    """Lists a host's sessions without a `HostConnection`, which would keep another executor's host from ending."""
    try:
        return list(await asyncio.wait_for(host.actor.sessions.remote(), SILENCE_SECONDS))
    except ActorDiedError:
        return []
    except (RayError, TimeoutError) as error:
        raise KernelError(f"Ray node {host.node_id[:8]} did not list its sessions: {error!r}") from error
