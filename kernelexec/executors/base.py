"""What every executor offers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

from kernelexec.backend.cell import InputFiles
from kernelexec.errors import UnsupportedError, UnsupportedLanguageError
from kernelexec.executors.context import CodeExecutorContext
from kernelexec.languages import PYTHON, canonical
from kernelexec.sessions import AsyncSession, Session
from kernelexec.sessions.blocking import TextCallback
from kernelexec.tool_definition import ToolDefinition


class BaseCodeExecutor(ABC):
    """Runs code. A subclass needs only `execute`, and `get_supported_languages` if it runs more than Python."""

    @abstractmethod
    def execute(
        self,
        code: str,
        language: str = "python",
        context: CodeExecutorContext | None = None,
        *,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
    ) -> dict[str, Any]:
        """Runs a cell in the context's session, or without a context in a one-off session.

        Returns `ExecutionResult.to_dict()`. A cell that fails is a result; misuse raises a `KernelExecError`.
        """

    async def aexecute(
        self, code: str, language: str = "python", context: CodeExecutorContext | None = None, **options: Any
    ) -> dict[str, Any]:
        """`execute`, without blocking the event loop."""
        return await asyncio.to_thread(self.execute, code, language, context, **options)

    def get_supported_languages(self) -> list[str]:
        return [PYTHON]

    def is_supported_language(self, language: str) -> bool:
        return canonical(language) in self.get_supported_languages()

    def tool_definition(self, languages: str | Iterable[str] | None = None, **details: Any) -> ToolDefinition:
        """This executor as a tool for a model, with all of its languages unless told which."""
        names = (
            [languages]
            if isinstance(languages, str)
            else list(self.get_supported_languages() if languages is None else languages)
        )
        for name in names:
            if not self.is_supported_language(name):
                supported = ", ".join(self.get_supported_languages())
                raise UnsupportedLanguageError(f"This executor cannot run {name!r}. Supported: {supported}.")
        return ToolDefinition([canonical(name) for name in names], **details)

    def session(self, session_id: str) -> Session:
        """The typed API of the session that contexts with this id use."""
        raise UnsupportedError(f"{type(self).__name__} has no session API")

    def async_session(self, session_id: str) -> AsyncSession:
        raise UnsupportedError(f"{type(self).__name__} has no session API")

    def close(self) -> None:  # noqa: B027
        """Releases whatever the executor holds."""

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
