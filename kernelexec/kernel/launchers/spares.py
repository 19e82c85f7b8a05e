"""A small stock of started, unused kernels, so that a new session waits for none. No kernel is ever reused."""

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from kernelexec import background
from kernelexec.errors import KernelExecError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.launchers.base import Provisioner
from kernelexec.kernel.launchers.folders import Layout, Scratch
from kernelexec.workspace import remove_tree

STOCK = 2
# Long enough for the first cell of the session that took a spare to have the processor to itself.
_REFILL_AFTER_SECONDS = 0.05
# A session may begin by writing files, and a kernel that it does not claim counts against no limit.
_RESERVATION_SECONDS = 5


@dataclass(frozen=True)
class _Spare:
    kernel: Kernel
    layout: Layout
    conditions: object


class Spares:
    def __init__(self, provisioner: Provisioner, scratch: Scratch, directory: Path | None) -> None:
        """Makes an empty stock. Each spare comes with a new workspace, unless all sessions work in one `directory`."""
        self._provisioner = provisioner
        self._scratch = scratch
        self._directory = directory
        self._ready: deque[_Spare] = deque()
        self._reserved: dict[Layout, _Spare] = {}
        self._refilling: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()

    def reserve(self) -> Layout:
        """Returns the folders for a new session.

        If a spare was ready they are that kernel's, and `claim` gives the kernel.
        """
        if self._refilling is None or self._refilling.done():
            self._refilling = background.start(self._refill())
        if not self._ready:
            return self._new_layout()
        spare = self._ready.popleft()
        self._reserved[spare.layout] = spare
        background.get_loop().call_later(_RESERVATION_SECONDS, lambda: background.start(self.cancel(spare.layout)))
        return spare.layout

    async def claim(self, layout: Layout) -> Kernel | None:
        spare = self._reserved.get(layout)
        if spare and spare.kernel.is_alive and spare.conditions == self._provisioner.conditions():
            return self._reserved.pop(layout).kernel
        await self.cancel(layout)
        return None

    async def cancel(self, layout: Layout) -> None:
        if layout in self._reserved:
            async with self._changing:
                if spare := self._reserved.pop(layout, None):
                    await spare.kernel.close()

    async def fill(self) -> None:
        await self._provisioner.wait_until_warm()
        while len(self._ready) < STOCK:
            async with self._changing:
                if len(self._ready) < STOCK:
                    self._ready.append(await self._start())

    async def close(self) -> None:
        # Under the lock no kernel is half started, so cancelling leaks none.
        async with self._changing:
            if self._refilling:
                self._refilling.cancel()
            spares = [*self._ready, *self._reserved.values()]
            self._ready.clear()
            self._reserved.clear()
            await asyncio.gather(*(spare.kernel.close() for spare in spares))

    async def _refill(self) -> None:
        await asyncio.sleep(_REFILL_AFTER_SECONDS)
        with contextlib.suppress(KernelExecError, OSError):  # The next session will meet the error itself.
            await self.fill()

    def _new_layout(self) -> Layout:
        return Layout.create(self._scratch.new_folder("session"), self._directory)

    async def _start(self) -> _Spare:
        conditions, layout = self._provisioner.conditions(), self._new_layout()
        try:
            return _Spare(await self._provisioner.start(layout), layout, conditions)
        except KernelExecError:
            await background.offload(remove_tree, layout.folder)
            raise
