"""A small stock of started, unused kernels, so that a new session waits for none. No kernel is ever reused."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from kernelexec import background
from kernelexec.errors import KernelExecError
from kernelexec.kernel.connection import Kernel
from kernelexec.platforms.base import Provisioner
from kernelexec.platforms.folders import Layout, Scratch
from kernelexec.workspace import remove_tree

STOCK = 2
# Long enough for the first cell of the session that took a spare to have the processor to itself.
_REFILL_AFTER_SECONDS = 0.05
# A session may begin by writing files, and a kernel that it does not claim counts against no limit.
_RESERVATION_SECONDS = 5


@dataclass(frozen=True, eq=False)
class _Spare:
    kernel: Kernel
    layout: Layout
    conditions: object


class Spares:
    """Keeps `STOCK` kernels of each size that the provisioner has."""

    def __init__(
        self,
        provisioner: Provisioner,
        scratch: Scratch,
        directory: Path | None,
        preload: Callable[[Kernel], Awaitable[bool]],
    ) -> None:
        """Makes an empty stock. Each spare comes with a new workspace, unless all sessions work in one `directory`.

        `preload` is called with each kernel that is not small, and returns whether the kernel is fit to keep.
        """
        self._provisioner = provisioner
        self._scratch = scratch
        self._directory = directory
        self._preload = preload
        sizes = (True, False) if provisioner.has_small_kernels else (False,)
        self._ready: dict[bool, deque[_Spare]] = {small: deque() for small in sizes}
        self._refilling: dict[bool, asyncio.Task[None]] = {}
        self._reserved: dict[Layout, _Spare] = {}
        self._preloading: set[_Spare] = set()
        self._changing = asyncio.Lock()
        self._is_closed = False

    def reserve(self, *, small: bool) -> Layout:
        """Returns the folders for a new session.

        If a spare was ready they are that kernel's, and `claim` gives the kernel.
        """
        for size in self._ready:
            self._refill(size, _REFILL_AFTER_SECONDS)
        if not self._ready[small]:
            return self._new_layout()
        spare = self._ready[small].popleft()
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
        """Returns once the stock is full, and raises if a kernel cannot be started."""
        for small in self._ready:
            await asyncio.shield(self._refill(small, 0))

    async def close(self) -> None:
        # Under the lock no kernel is half started, so none is missed.
        async with self._changing:
            self._is_closed = True
            spares = [*self._reserved.values(), *self._preloading]
            self._reserved.clear()
            for stock in self._ready.values():
                spares += stock
                stock.clear()
            await asyncio.gather(*(spare.kernel.close() for spare in spares))

    def _refill(self, small: bool, delay: float) -> asyncio.Task[None]:
        if small not in self._refilling or self._refilling[small].done():
            self._refilling[small] = background.start(self._fill(small, delay))
            # Unless `fill` is waiting, an error is dropped: the next session will meet it too.
            self._refilling[small].add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._refilling[small]

    async def _fill(self, small: bool, delay: float) -> None:
        await asyncio.sleep(delay)
        if not self._is_closed:
            await self._provisioner.wait_until_warm(small=small)
        while len(self._ready[small]) < STOCK:
            async with self._changing:
                if self._is_closed:
                    return
                self._preloading.add(spare := await self._start(small))
            is_fit = small or await self._preload(spare.kernel)
            async with self._changing:
                self._preloading.remove(spare)
                if self._is_closed:
                    return
                if is_fit:
                    self._ready[small].append(spare)
                else:
                    await spare.kernel.close()
                    await background.offload(remove_tree, spare.layout.folder)

    def _new_layout(self) -> Layout:
        return Layout.create(self._scratch.new_folder("session"), self._directory)

    async def _start(self, small: bool) -> _Spare:
        conditions, layout = self._provisioner.conditions(), self._new_layout()
        try:
            return _Spare(await self._provisioner.start(layout, small=small), layout, conditions)
        except KernelExecError:
            await background.offload(remove_tree, layout.folder)
            raise
