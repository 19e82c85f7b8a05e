"""A small stock of started, unused kernels, so that a new session waits for none. No kernel is ever reused."""

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from kernelexec import background
from kernelexec.client.kernel import Kernel
from kernelexec.errors import KernelExecError
from kernelexec.launchers.base import Provisioner
from kernelexec.launchers.scratch import Scratch
from kernelexec.launchers.site import Site
from kernelexec.workspace import remove_tree

STOCK = 2
# Long enough for the first cell of the session that took a spare to have the processor to itself.
_REFILL_AFTER_SECONDS = 0.05


@dataclass(frozen=True)
class Spare:
    kernel: Kernel
    site: Site
    conditions: object


class Spares:
    def __init__(self, provisioner: Provisioner, scratch: Scratch, directory: Path | None) -> None:
        """Each spare comes with a new workspace, unless all sessions work in one `directory`."""
        self._provisioner = provisioner
        self._scratch = scratch
        self._directory = directory
        self._ready: deque[Spare] = deque()
        self._refilling: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()

    async def take(self) -> Spare:
        try:
            while self._ready:
                spare = self._ready.popleft()
                if spare.kernel.is_alive and spare.conditions == self._provisioner.conditions():
                    return spare
                await self._discard(spare)
            return await self._start()
        finally:
            if self._refilling is None or self._refilling.done():
                self._refilling = background.start(self._refill())

    async def fill(self) -> None:
        await self._provisioner.wait_until_warm()
        while len(self._ready) < STOCK:
            async with self._starting:
                if len(self._ready) < STOCK:
                    self._ready.append(await self._start())

    async def close(self) -> None:
        # Under the lock no kernel is half started, so cancelling leaks none.
        async with self._starting:
            if self._refilling:
                self._refilling.cancel()
            while self._ready:
                await self._discard(self._ready.pop())

    async def _refill(self) -> None:
        await asyncio.sleep(_REFILL_AFTER_SECONDS)
        with contextlib.suppress(KernelExecError, OSError):  # The next session will meet the error itself.
            await self.fill()

    async def _start(self) -> Spare:
        conditions = self._provisioner.conditions()
        site = Site.create(self._scratch.new_folder("session"), self._directory)
        try:
            return Spare(await self._provisioner.start(site), site, conditions)
        except KernelExecError:
            await background.offload(remove_tree, site.folder)
            raise

    async def _discard(self, spare: Spare) -> None:
        await spare.kernel.close()
        await background.offload(remove_tree, spare.site.folder)
