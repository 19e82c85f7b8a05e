"""What a driver can ask of a host's engine. Each public method is a `Request.operation`."""

import contextvars
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from kernelexec import background, packing
from kernelexec.backend.cell import Cell
from kernelexec.backend.interface import SessionBackend
from kernelexec.background import offload
from kernelexec.errors import PackageError
from kernelexec.models import ExecutionResult, SessionInfo
from kernelexec.models.environment import ExecutionEnvironment
from kernelexec.services.ray.calls import Call
from kernelexec.services.ray.messages import CellOrder, SeedOffer
from kernelexec.services.ray.seeds import Receiver
from kernelexec.services.ray.tenants import Engine, Tenants
from kernelexec.services.ray.tools import current_call

T = TypeVar("T")


class Operations:
    def __init__(self, engine: Engine, tenants: Tenants) -> None:
        self._engine = engine
        self._tenants = tenants
        self._seeds = Receiver()

    async def run(self, call: Call, order: CellOrder, offers: Mapping[str, SeedOffer]) -> ExecutionResult:
        context = contextvars.Context()
        context.run(current_call.set, call)
        cell = call.cell = Cell(
            order.code,
            self._engine.languages.get(order.language),
            order.timeout,
            order.atomic,
            order.input_files,
            order.env,
            on_event=call.publish if order.streams else None,
            context=context,
            loop=background.get_loop(),
            stop_requested=order.stop_requested or call.stop_requested,
            abandoned=order.abandoned,
        )

        async def run(session: SessionBackend) -> ExecutionResult:
            cell.seeds = await self._seeds.seeds_for(session, offers)
            return await session.run(cell)

        try:
            return await self._in_turn(call, run)
        finally:
            call.cell = None
            if not call.request.durable:  # Here, since the driver may have died.
                await self._engine.delete(call.request.session_id)

    async def offer(self, call: Call, offers: Mapping[str, SeedOffer], create: bool) -> bool:
        async def offer(session: SessionBackend) -> None:
            await session.offer(await self._seeds.seeds_for(session, offers))

        if goes_ahead := create or await self.exists(call):
            await self._in_turn(call, offer)
        return goes_ahead

    async def set_variable(self, call: Call, name: str, content: bytes, language: str) -> None:
        async def assign(session: SessionBackend) -> None:
            value = await offload(packing.unpack_for_kernel, content)
            await session.set_variable(name, value, self._engine.languages.get(language))

        await self._in_turn(call, assign)

    async def get_variable(self, call: Call, name: str, language: str) -> bytes:
        value = await self._in_turn(call, lambda session: session.get_variable(name, language))
        return await offload(packing.pack_data, name, value)

    async def install(self, call: Call, requirements: list[str]) -> None:
        async def install(session: SessionBackend) -> None:
            if call.stop_requested:
                raise PackageError("The installation was interrupted before it started")
            await session.install(requirements)

        await self._in_turn(call, install)

    async def forward(self, call: Call, method: str, *arguments: Any) -> Any:
        """For those of a session's methods whose arguments and results cross as they are."""
        return await self._in_turn(call, lambda session: getattr(session, method)(*arguments))

    async def fork(self, call: Call, new_id: str, ticket: int) -> None:
        tenant = self._tenants.enter(new_id, ticket)
        try:
            await self._engine.fork(call.request.session_id, new_id)
        finally:
            self._tenants.leave(tenant)

    async def hibernate(self, call: Call) -> list[str]:
        return await self._engine.hibernate(call.request.session_id)

    async def release(self, call: Call) -> None:
        await self._engine.release(call.request.session_id)

    async def delete(self, call: Call) -> bool:
        self._engine.take_losses(call.request.session_id)
        return await self._engine.delete(call.request.session_id)

    async def interrupt(self, call: Call) -> bool:
        return await self._engine.interrupt(call.request.session_id)

    async def exists(self, call: Call) -> bool:
        return await self._engine.exists(call.request.session_id)

    async def saved_sessions(self, call: Call) -> list[SessionInfo]:
        return [info for info in await self._engine.describe() if info.status == "saved"]

    async def language(self, call: Call, name: str) -> tuple[str, str]:
        language = await offload(self._engine.languages.get, name)
        return language.name, language.family

    async def language_names(self, call: Call) -> list[str]:
        return await offload(self._engine.languages.names)

    async def environment(self, call: Call) -> ExecutionEnvironment:
        return await offload(self._engine.environment)

    async def _in_turn(self, call: Call, operation: Callable[[SessionBackend], Awaitable[T]]) -> T:
        async def operate(session: SessionBackend) -> T:
            call.session = session
            try:
                return await operation(session)
            finally:
                call.session = None

        request = call.request
        return await self._engine.use(request.session_id, operate, request.directory, durable=request.durable)
