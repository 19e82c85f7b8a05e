"""Untrusted code, in a sandbox that needs no daemon, root or account."""

from collections.abc import Collection
from typing import Any

from kernelexec.executors.managed import ManagedExecutor
from kernelexec.launchers import SandboxLauncher


class BuiltInCodeExecutor(ManagedExecutor):
    """Runs each session in its own sandbox, which sees its workspace and nothing else of the host's.

    `allowed_modules` lists what cells may import, and None allows all. `max_memory` is in MB.
    Raises `SandboxError` on a machine that offers no sandbox.
    """

    def __init__(
        self,
        allowed_modules: Collection[str] | None = None,
        timeout: float = 30,
        max_memory: float | None = 512,
        **options: Any,
    ) -> None:
        super().__init__(
            SandboxLauncher(), allowed_modules=allowed_modules, timeout=timeout, max_memory=max_memory, **options
        )
