"""Seeds' values on their way through Ray's object store. `remote/rpc.py` decides which of them are sent.

Sessions share a value by the hash of its bytes, never by its digest: under `kernelexec serve` a client chooses that.
"""

import asyncio
import dataclasses
import hashlib
import weakref
from typing import Any

import ray

from kernelexec import background, packing
from kernelexec.backends.seeds import Offers, Seed
from kernelexec.background import offload
from kernelexec.errors import VariableError
from kernelexec.remote.ray.messages import SILENCE_SECONDS, PackedValue

_INLINE_BYTES = 64 * 1024


class SeedPacker:
    """Encodes seeds in the driver.

    A large value stays in the object store for as long as a context has it as a seed.
    """

    def __init__(self) -> None:
        self._by_seed: weakref.WeakKeyDictionary[Seed, PackedValue] = weakref.WeakKeyDictionary()
        self._by_hash: weakref.WeakValueDictionary[str, PackedValue] = weakref.WeakValueDictionary()
        self._packing = asyncio.Lock()  # Without it, each session of a burst would hold its own copy.

    async def pack(self, seed: Seed) -> PackedValue:
        async with self._packing:
            if seed not in self._by_seed:
                self._by_seed[seed] = await offload(self._pack, seed)
            return self._by_seed[seed]

    def _pack(self, seed: Seed) -> PackedValue:
        content = packing.pack_for_kernel(seed.name, seed.value)
        sha256 = hashlib.sha256(content).hexdigest()
        if not (packed := self._by_hash.get(sha256)):
            try:
                packed = PackedValue(sha256, ray.put(content) if len(content) > _INLINE_BYTES else content)
            except ray.exceptions.RayError as error:
                raise VariableError(f"The value of {seed.name!r} cannot be sent: {error}") from error
            self._by_hash[sha256] = packed
        return packed


class _CachedSeed(Seed):
    def __init__(self, name: str, fetched: "asyncio.Task[object]") -> None:
        super().__init__(name, fetched.result())
        self._fetched = fetched  # This reference keeps the value in the cache.


class SeedCache:
    """Decodes seeds on a host. It holds one copy of a value, for as long as any of its sessions has that as a seed."""

    def __init__(self) -> None:
        self._by_hash: weakref.WeakValueDictionary[str, asyncio.Task[object]] = weakref.WeakValueDictionary()

    async def unpack(self, offers: Offers) -> Offers:
        """Returns the offers in the form that `OfferedSeeds` takes."""
        return {
            name: dataclasses.replace(offer, value=offer.value and await self._seed(name, offer.value))
            for name, offer in offers.items()
        }

    async def _seed(self, name: str, packed: PackedValue) -> Seed:
        if not (fetched := self._by_hash.get(packed.sha256)):
            fetched = self._by_hash[packed.sha256] = background.start(_fetch(packed.content))
        try:
            await fetched
        except (ray.exceptions.RayError, TimeoutError) as error:
            self._by_hash.pop(packed.sha256, None)
            raise VariableError(f"The value of {name!r} did not reach the session's node: {error!r}") from error
        return _CachedSeed(name, fetched)


async def _fetch(content: Any) -> object:
    if not isinstance(content, bytes):
        async with asyncio.timeout(10 * SILENCE_SECONDS):
            content = await content
    return await offload(packing.unpack_for_kernel, content)
