"""What a vendor's driver provides. Its failures are `KernelError`s that name the cause."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from kernelexec import background
from kernelexec.errors import KernelError
from kernelexec.kernel import messages
from kernelexec.kernel.languages import PYTHON
from kernelexec.models import ErrorInfo
from kernelexec.options import Arguments, Environment, OnAudit, OutputLimit, Seconds, no_startup_variables
from kernelexec.platforms import SandboxLauncher

T = TypeVar("T")
OnOutput = Callable[[messages.Stream | messages.Shown], None]
JAVASCRIPT = "javascript"

REQUEST_SECONDS = 120
"""Any request other than a cell may take this long."""


class SandboxGoneError(KernelError):
    """The sandbox has expired or was deleted."""


class VendorOptions(Arguments):
    timeout: Seconds = 60
    max_output: OutputLimit = 50_000
    env: Annotated[Environment, no_startup_variables("and the vendor's is already running")] | None = None
    on_audit: OnAudit | None = None

    @classmethod
    def _explain(cls, fault: Any) -> str:
        if fault["type"] == "extra_forbidden" and (name := fault["loc"][0]) in SandboxLauncher._options.model_fields:
            return (
                f"A vendor's sandbox cannot honour the option {name!r}: its options are {', '.join(cls.model_fields)}"
            )
        return super()._explain(fault)


@dataclass(frozen=True)
class Response:
    stdout: str = ""
    stderr: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    exit_code: int = 0


class VendorSandbox(ABC):
    """A namespace that lasts, in a folder that takes uploads."""

    name: str

    @abstractmethod
    async def exchange(self, code: str, uploads: Mapping[str, bytes], wanted: str, seconds: float) -> Response:
        """Uploads files and runs code. The response has the file `wanted`, if the code made it."""

    @abstractmethod
    async def keep_alive(self, busy_seconds: float) -> None:
        """Extends the sandbox's life. It is called before each use."""

    @abstractmethod
    async def delete(self) -> None: ...


class IPythonSandbox(VendorSandbox):
    """A sandbox with a Jupyter kernel for each language."""

    @abstractmethod
    async def run_cell(
        self, code: str, on_output: OnOutput, language: str = PYTHON, env: Mapping[str, str] | None = None
    ) -> ErrorInfo | None:
        """Streams a cell's output. Cancelling it hangs up, which asks the vendor to interrupt the cell."""

    @abstractmethod
    async def wait_until_idle(self, language: str = PYTHON) -> None:
        """Returns once an interrupted cell has ended, and the kernel takes requests again."""


class Driver(ABC):
    vendor: ClassVar[str]
    max_transfer: ClassVar[int]
    """One request or reply may have this many bytes."""
    max_timeout: ClassVar[float] = float("inf")
    has_sandbox_per_language: ClassVar[bool] = False

    @abstractmethod
    async def create(self, language: str = PYTHON) -> VendorSandbox: ...

    async def close(self) -> None:  # noqa: B027
        """Deletes whatever the sandboxes shared."""


async def in_thread(work: Callable[[], T]) -> T:
    """Runs blocking work in a thread of its own, since a few long cells would fill the pool that `offload` uses."""
    try:
        done = background.start_thread("vendor", work)
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        return work()
    return await done


def failure(vendor: str, action: str, error: Exception) -> KernelError:
    return KernelError(f"{vendor} could not {action}: {type(error).__name__}: {error!s:.1000}")
