"""Code with the host's own rights."""

import os
from typing import Any

from kernelexec.executors.managed import ManagedExecutor
from kernelexec.launchers import LocalLauncher


class UnsafeLocalCodeExecutor(ManagedExecutor):
    """Runs code with no isolation: it can read and do whatever this process can. Use it only for trusted code."""

    def __init__(
        self, working_directory: str | os.PathLike[str] | None = None, timeout: float = 60, **options: Any
    ) -> None:
        super().__init__(LocalLauncher(), working_directory=working_directory, timeout=timeout, **options)
