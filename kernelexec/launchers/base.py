"""The seam between sessions and the places where kernels run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from kernelexec.client.kernel import Kernel
from kernelexec.languages import Languages
from kernelexec.launchers.scratch import Scratch
from kernelexec.launchers.site import Site
from kernelexec.options import Options


class Provisioner(ABC):
    """Starts kernels for one manager. Its coroutines run on the engine's loop."""

    python_worker: str
    """The worker that runs Python cells."""
    languages: Languages
    isolation: str
    """What keeps kernels from the host, or "none"."""
    packages: Sequence[str] = ()
    """Requirements to install before each session's first cell."""

    @property
    def is_trusted(self) -> bool:
        """Whether the kernels' code could do whatever the host can, so that unpickling their values adds no risk."""
        return self.isolation == "none"

    @abstractmethod
    async def start(self, site: Site) -> Kernel:
        """A new kernel that is ready for its first Python cell."""

    @abstractmethod
    async def wait_until_warm(self) -> None:
        """Returns once new kernels are as quick as they will get."""

    @abstractmethod
    async def close(self) -> None:
        """Called after all of its kernels have been closed."""

    def check_directory(self, directory: Path) -> None:  # noqa: B027
        """Raises if kernels cannot be given this working directory."""

    def conditions(self) -> object:
        """Whatever a kernel takes from the host when it starts. One started under other conditions is out of date."""
        return None


class Launcher(ABC):
    """A way to run kernels, to be given to a `SessionManager`. Its methods are not for users to call or override."""

    _options: ClassVar[type[Options]] = Options

    @abstractmethod
    def _provision(self, options: Options, scratch: Scratch) -> Provisioner:
        """Checks that `options` can be honoured, and starts nothing yet."""
