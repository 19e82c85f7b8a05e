"""Takes a session from requirements to wheels unpacked in its kernel."""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from kernelexec import background
from kernelexec.client.kernel import Answer, Kernel
from kernelexec.errors import PackageError, UnsupportedError, WorkspaceError
from kernelexec.packages.wheels import Wheel
from kernelexec.workspace import remove_tree

FETCH_SECONDS = 600
UNPACK_SECONDS = 300


class Wheelhouse:
    """Fetches wheels for all of a manager's sessions, and keeps those that each of them starts with."""

    def __init__(self, preset: Sequence[str], new_folder: Callable[[str], Path]) -> None:
        self.preset = list(preset)
        self.new_folder = new_folder
        self._preset_wheels: dict[str, list[Wheel]] = {}
        self._turn = asyncio.Lock()

    async def fetch_preset(self, inventory: str) -> list[Wheel]:
        """New sessions have the same packages, and share one fetch whichever of them the template has imported."""
        installed = inventory.replace('"is_fixed": true', '"is_fixed": false')
        async with self._turn:
            if installed not in self._preset_wheels:
                self._preset_wheels[installed] = await _fetch(self.preset, inventory, self.new_folder("wheels"))
            return self._preset_wheels[installed]


class Installer:
    """One session's installs. Each returns the kernel's last answer, which tells of any fault in the kernel."""

    def __init__(self, wheelhouse: Wheelhouse, worker: str) -> None:
        self.lacks_preset = bool(wheelhouse.preset)
        self._wheelhouse = wheelhouse
        self._worker = worker
        self._fetching: asyncio.Task[list[Wheel]] | None = None

    async def install_preset(self, kernel: Kernel) -> Answer:
        answer = await self._install(kernel, self._wheelhouse.fetch_preset)
        self.lacks_preset = _failed(answer)
        return answer

    async def install(self, kernel: Kernel, requirements: list[str]) -> Answer:
        if self._worker != "python":
            raise UnsupportedError("Packages cannot be added to a kernel that is started from a kernelspec")
        folder = self._wheelhouse.new_folder("wheels")
        try:
            return await self._install(kernel, lambda inventory: _fetch(requirements, inventory, folder))
        finally:
            await background.offload(remove_tree, folder)

    def interrupt(self) -> bool:
        """Stops a fetch, and returns whether there was one."""
        return self._fetching is not None and self._fetching.cancel()

    async def _install(self, kernel: Kernel, fetch: Callable[[str], Coroutine[Any, Any, list[Wheel]]]) -> Answer:
        answer = await kernel.request({"type": "list_packages", "worker": self._worker}, UNPACK_SECONDS)
        if _failed(answer):
            return answer
        self._fetching = background.start(fetch(answer.reply.text))
        try:
            wheels = await self._fetching
        except asyncio.CancelledError:
            raise PackageError("The fetch was interrupted, and nothing was installed") from None
        finally:
            self._fetching = None
        copies = {secrets.token_hex(8): wheel.path for wheel in wheels}
        try:
            await background.offload(_hand_over, kernel, copies)
            paths = [f"{kernel.exchange_inside}/{name}" for name in copies]
            return await kernel.request({"type": "install", "wheels": paths, "worker": self._worker}, UNPACK_SECONDS)
        finally:
            await background.offload(_take_back, kernel, copies)


async def _fetch(requirements: list[str], inventory: str, folder: Path) -> list[Wheel]:
    from kernelexec.packages.resolver import resolve  # Slow to import, and most hosts never need it.

    try:
        async with asyncio.timeout(FETCH_SECONDS):
            return await resolve(requirements, inventory, folder)
    except BaseException as error:
        await background.offload(remove_tree, folder)
        if isinstance(error, TimeoutError):
            raise PackageError(f"Fetching {', '.join(requirements)} passed its limit of {FETCH_SECONDS} s") from None
        raise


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


def _failed(answer: Answer) -> bool:
    return bool(answer.stop_reason or answer.reply.died is not None or answer.reply.error or answer.reply.refusal)
