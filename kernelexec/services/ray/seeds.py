"""Seeds across the cluster. Their digests go first, and a value goes only to a session that lacks it.

Sessions share a value by the hash of its bytes, never by its digest: under `kernelexec serve` a client chooses that.
"""

import asyncio
import hashlib
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import ray

from kernelexec import background, packing
from kernelexec.backend.interface import SessionBackend
from kernelexec.backend.seeds import Seed
from kernelexec.background import offload
from kernelexec.errors import VariableError
from kernelexec.services.ray.messages import SILENCE_SECONDS, Cargo, MissingSeeds, SeedOffer

_INLINE_BYTES = 64 * 1024


class Sender:
    """In a driver. A large value stays in the object store for as long as a context has it as a seed."""

    def __init__(self, join: Callable[[], Awaitable[None]]) -> None:
        self._join = join
        self._by_seed: weakref.WeakKeyDictionary[Seed, Cargo] = weakref.WeakKeyDictionary()
        self._by_hash: weakref.WeakValueDictionary[str, Cargo] = weakref.WeakValueDictionary()
        self._packing = asyncio.Lock()  # Or a burst of sessions would hold a copy each.

    async def offers(self, seeds: Mapping[str, Seed], with_values: Collection[str]) -> dict[str, SeedOffer]:
        return {
            name: SeedOffer(
                seed.digest or await offload(seed.compute_digest),
                seed.forced,
                await self._cargo(seed) if name in with_values else None,
            )
            for name, seed in seeds.items()
        }

    async def _cargo(self, seed: Seed) -> Cargo:
        await self._join()
        async with self._packing:
            if seed not in self._by_seed:
                self._by_seed[seed] = await offload(self._pack, seed)
            return self._by_seed[seed]

    def _pack(self, seed: Seed) -> Cargo:
        content = packing.pack_for_kernel(seed.name, seed.value)
        sha256 = hashlib.sha256(content).hexdigest()
        if not (cargo := self._by_hash.get(sha256)):
            try:
                cargo = Cargo(sha256, ray.put(content) if len(content) > _INLINE_BYTES else content)
            except ray.exceptions.RayError as error:
                raise VariableError(f"The value of {seed.name!r} cannot be sent: {error}") from error
            self._by_hash[sha256] = cargo
        return cargo


class _SharedSeed(Seed):
    def __init__(self, name: str, source: "asyncio.Task[object]", offer: SeedOffer) -> None:
        super().__init__(name, source.result(), forced=offer.forced)
        self.digest = offer.digest
        self.source = source
        """Keeps the value in the host's stock."""


class Receiver:
    """In a host. It holds one copy of a value, for as long as any of its sessions has that as a seed."""

    def __init__(self) -> None:
        self._latest: weakref.WeakKeyDictionary[SessionBackend, dict[str, _SharedSeed]] = weakref.WeakKeyDictionary()
        self._stock: weakref.WeakValueDictionary[str, asyncio.Task[object]] = weakref.WeakValueDictionary()

    async def seeds_for(self, session: SessionBackend, offers: Mapping[str, SeedOffer]) -> Mapping[str, Seed]:
        """To be called in the session's turn, so that no other driver's seeds come in between."""
        if not offers:
            return {}
        latest = self._latest.setdefault(session, {})
        held = {name: seed for name, seed in latest.items() if name in offers and seed.digest == offers[name].digest}
        if missing := [name for name, offer in offers.items() if not (offer.cargo or name in held)]:
            raise MissingSeeds(*missing)
        for name, offer in offers.items():
            if offer.cargo and (offer.forced or name not in held):
                latest[name] = _SharedSeed(name, await self._fetched(name, offer.cargo), offer)
        return {name: latest[name] for name in offers}

    async def _fetched(self, name: str, cargo: Cargo) -> "asyncio.Task[object]":
        if not (source := self._stock.get(cargo.sha256)):
            source = self._stock[cargo.sha256] = background.start(_fetch(cargo.content))
        try:
            await source
        except (ray.exceptions.RayError, TimeoutError) as error:
            self._stock.pop(cargo.sha256, None)
            raise VariableError(f"The value of {name!r} did not reach the session's node: {error!r}") from error
        return source


async def _fetch(content: Any) -> object:
    if not isinstance(content, bytes):
        async with asyncio.timeout(10 * SILENCE_SECONDS):
            content = await content
    return await offload(packing.unpack_for_kernel, content)
