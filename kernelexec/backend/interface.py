"""What the facades need of sessions, wherever their kernels are. All coroutines run on the engine's loop."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Protocol, TypeVar

from kernelexec.backend.cell import Cell, FilePath
from kernelexec.backend.seeds import Seed
from kernelexec.client.messages import Reply
from kernelexec.errors import UnsupportedError
from kernelexec.languages import Language
from kernelexec.models import ExecutionResult, FileInfo, SessionInfo, VariableInfo
from kernelexec.models.environment import ExecutionEnvironment
from kernelexec.options import Arguments
from kernelexec_kernel.wire import Message

if TYPE_CHECKING:
    from nbformat import NotebookNode

T = TypeVar("T")


def refuse(operation: str) -> NoReturn:
    raise UnsupportedError(f"This executor does not support {operation}")


class LanguageSet(Protocol):
    """May be asked from any thread."""

    def get(self, language: str) -> Language: ...
    def names(self) -> list[str]: ...


class SessionBackend(ABC):
    """One session. Its pool lets in one call at a time; only `interrupt` comes in between."""

    @abstractmethod
    async def run(self, cell: Cell) -> ExecutionResult: ...

    @abstractmethod
    def interrupt(self, only: Cell | None = None) -> bool:
        """Stops the call in progress, or with `only` just that one. Returns whether there was any."""

    @abstractmethod
    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        """Takes seeds, which reach the kernel before its next request."""

    @abstractmethod
    async def set_variable(self, name: str, value: object, language: Language) -> None: ...

    @abstractmethod
    async def get_variable(self, name: str, language: str) -> object: ...

    @abstractmethod
    async def variables(self, language: str) -> list[VariableInfo]: ...

    @abstractmethod
    async def write_file(self, path: FilePath, content: bytes | str) -> None: ...

    @abstractmethod
    async def read_file(self, path: FilePath) -> bytes: ...

    @abstractmethod
    async def list_files(self) -> list[FileInfo]: ...

    async def describe(self, max_chars: int) -> str:
        refuse("describe()")

    async def to_notebook(self) -> "NotebookNode":
        refuse("to_notebook()")

    async def install(self, requirements: list[str]) -> None:
        refuse("install()")

    async def restart(self) -> None:
        refuse("restart()")

    async def undo(self, steps: int) -> None:
        refuse("undo()")

    async def query(self, request: Message) -> Reply:
        """For a Jupyter console's completion and inspection."""
        refuse("completion and inspection")


class PoolBackend(ABC):
    """All of a manager's sessions. Its attributes may be read from any thread."""

    options: Arguments
    languages: LanguageSet
    is_closed = False

    @abstractmethod
    async def use(
        self,
        session_id: str,
        operation: Callable[[SessionBackend], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
    ) -> T:
        """Runs `operation` when the session's earlier calls are done. The session is made on first use."""

    @abstractmethod
    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool: ...

    @abstractmethod
    async def exists(self, session_id: str) -> bool: ...

    @abstractmethod
    async def describe(self) -> list[SessionInfo]: ...

    @abstractmethod
    async def delete(self, session_id: str) -> bool: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def offer(self, session_id: str, seeds: Mapping[str, Seed], directory: Path | None) -> bool:
        """Gives seeds to the session if it exists, and tells whether it does. No later call may overtake it."""
        exists = await self.exists(session_id)
        if exists:
            await self.use(session_id, lambda session: session.offer(seeds), directory)
        return exists

    def environment(self) -> ExecutionEnvironment:
        """Says what cells will find, as far as that is known without starting a session. It may block."""
        return ExecutionEnvironment()

    async def release(self, session_id: str) -> None:
        """Serves `Session.close`."""
        await self.delete(session_id)

    async def warm_up(self) -> None:
        refuse("warm_up()")

    async def fork(self, source_id: str, new_id: str) -> None:
        refuse("fork()")

    async def hibernate(self, session_id: str) -> list[str]:
        refuse("hibernate()")
