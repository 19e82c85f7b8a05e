"""What each platform does in its own way for a kernel that comes from a template. `isolation.py` chooses one."""

from abc import ABC, abstractmethod
from typing import Literal

from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import KernelLimits
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec_kernel.wire import Message

Isolation = Literal["namespaces", "landlock", "portable"]


class Platform(ABC):
    forks_workers: bool
    """If false, the template imports nothing, workers never fork, and snapshots are files of saved variables."""

    @abstractmethod
    def isolation_faults(self) -> dict[Isolation, str | None]:
        """Returns why each of its sandboxes does not work here, or None if it does. The best comes first."""

    def add_settings(self, kernel: Kernel, settings: Message, limits: KernelLimits) -> None:  # noqa: B027
        """Adds its own to the settings of a kernel that has yet to start."""

    @abstractmethod
    def guard(self, kernel: Kernel, settings: Message, limits: KernelLimits) -> LimitPolicy:
        """Blocks. Returns the guard of a kernel whose first worker has started."""
