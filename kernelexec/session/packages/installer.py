"""Takes requirements to wheels unpacked by a kernel: for one session, or once for all of an executor's.

Wheels are unpacked in the sandbox and within its limits, by an interpreter that may be Python 3.9 and lack PyPA's
`installer`. That also leaves an older version's files in place, and its scripts fail if Python's path has a space.
"""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kernelexec import background
from kernelexec.errors import PackageError, UnsupportedError, WorkspaceError
from kernelexec.kernel import requests
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.replies import Answer, Reply
from kernelexec.workspace import remove_tree

if TYPE_CHECKING:
    from kernelexec.session.packages.resolver import Wheel

FETCH_SECONDS = 600
UNPACK_SECONDS = 300

T = TypeVar("T")


class SharedPackages:
    """An executor's `packages`. One kernel that runs no cell installs them, and all sessions read that copy."""

    def __init__(
        self, requirements: list[str], start_kernel: Callable[[], Awaitable[Kernel]], new_folder: Callable[[str], Path]
    ) -> None:
        self._requirements = requirements
        self._start_kernel = start_kernel
        self._installer = Installer(None, "python", new_folder)
        self._installing: asyncio.Task[None] | None = None
        self._kernel: Kernel | None = None
        self._is_closed = False

    async def wait(self) -> None:
        """Returns once they are installed. After a failure, the next call tries again."""
        if self._installing is None or (self._installing.done() and self._installing.exception()):
            self._installing = background.start(self._install())
        await asyncio.shield(self._installing)

    async def close(self) -> None:
        self._is_closed = True
        if self._kernel:
            self._kernel.abandon("was closed")
        self._installer.interrupt()
        if self._installing:
            await asyncio.gather(self._installing, return_exceptions=True)

    async def _install(self) -> None:
        kernel = self._kernel = await self._start_kernel()
        try:
            if not self._is_closed:
                answer = await self._installer.install(kernel, self._requirements, compile=True)
                if problem := answer.fault:
                    raise PackageError(f"The packages could not be installed: {problem}")
        finally:
            self._kernel = None
            await kernel.close()


class Installer:
    """One session's installs. Each returns the kernel's last answer, which tells of any fault in the kernel."""

    def __init__(self, shared: SharedPackages | None, worker: str, new_folder: Callable[[str], Path]) -> None:
        self.lacks_shared = shared is not None
        self._shared = shared
        self._worker = worker
        self._new_folder = new_folder
        self._waiting: asyncio.Task[Any] | None = None

    async def use_shared(self, kernel: Kernel) -> Answer[Reply]:
        """Waits for the executor's packages, and has the kernel look again, since it may have started before them."""
        assert self._shared
        await self._interruptibly(self._shared.wait())
        answer = await kernel.request(requests.Install([]), self._worker, UNPACK_SECONDS)
        self.lacks_shared = bool(answer.fault)
        return answer

    async def wait_for_shared(self) -> None:
        """Returns once the executor's packages are on the disk."""
        if self._shared:
            await self._shared.wait()

    async def install(self, kernel: Kernel, requirements: list[str], *, compile: bool = False) -> Answer[Reply]:
        if self._worker != "python":
            raise UnsupportedError("Packages cannot be added to a kernel that is started from a kernelspec")
        answer = await kernel.request(requests.ListPackages(), self._worker, UNPACK_SECONDS)
        if answer.fault:
            return answer
        folder, copies = self._new_folder("wheels"), {}
        try:
            wheels = await self._interruptibly(_fetch(requirements, answer.reply.text, folder))
            copies = {secrets.token_hex(8): wheel.path for wheel in wheels}
            await background.offload(_hand_over, kernel, copies)
            request = requests.Install([f"{kernel.exchange_inside}/{name}" for name in copies], compile)
            return await kernel.request(request, self._worker, UNPACK_SECONDS)
        finally:
            await background.offload(_take_back, kernel, copies)
            await background.offload(remove_tree, folder)

    def interrupt(self) -> bool:
        """Stops a fetch, and returns whether there was one."""
        return self._waiting is not None and self._waiting.cancel()

    async def _interruptibly(self, work: Coroutine[Any, Any, T]) -> T:
        waiting = background.start(work)
        self._waiting = waiting
        try:
            return await waiting
        except asyncio.CancelledError:
            raise PackageError("The fetch was interrupted, and nothing was installed") from None
        finally:
            self._waiting = None


async def _fetch(requirements: list[str], inventory: str, folder: Path) -> "list[Wheel]":
    from kernelexec.session.packages.resolver import resolve  # Slow to import, and most hosts never need it.

    try:
        async with asyncio.timeout(FETCH_SECONDS):
            return await resolve(requirements, inventory, folder)
    except TimeoutError:
        raise PackageError(f"Fetching {', '.join(requirements)} passed its limit of {FETCH_SECONDS} s") from None


def _hand_over(kernel: Kernel, copies: dict[str, Path]) -> None:
    try:
        for name, path in copies.items():
            with path.open("rb") as source, kernel.exchange.create(name) as target:
                shutil.copyfileobj(source, target)
    except (WorkspaceError, OSError) as error:
        raise PackageError(f"The wheels cannot be handed to the kernel: {error}") from error


def _take_back(kernel: Kernel, copies: dict[str, Path]) -> None:
    for name in copies:
        with contextlib.suppress(WorkspaceError):
            kernel.exchange.remove(name)
