"""The interface of every executor, and its implementation on top of a session manager."""

import asyncio
import dataclasses
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

from kernelexec.api import streaming
from kernelexec.api.blocking import streaming as blocking_streaming
from kernelexec.api.blocking.managers import SessionManager
from kernelexec.api.blocking.sessions import Session
from kernelexec.api.context import CodeExecutorContext
from kernelexec.api.handles import SessionHandle
from kernelexec.api.keywords import CellKeywords, DefinitionKeywords, NoKeywords, RunKeywords, SessionKeywords
from kernelexec.api.sessions import AsyncSession
from kernelexec.api.streaming import TextCallback
from kernelexec.api.waiting import AsyncCaller, Caller
from kernelexec.backends.cell import Cell, InputFiles
from kernelexec.backends.targets import Target
from kernelexec.errors import OptionError, UnsupportedError, UnsupportedLanguageError
from kernelexec.kernel.languages import PYTHON, canonical
from kernelexec.options import DefaultSeconds
from kernelexec.platforms import Launcher
from kernelexec.remote.service import Service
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
        table_rows: int = 0,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
    ) -> dict[str, Any]:
        """Runs a cell in the context's session, or without a context in a one-off session.

        The other arguments are those of `Session.run`.
        Returns `ExecutionResult.to_dict()`. A cell that fails is a result; misuse raises a `KernelExecError`.
        """

    async def aexecute(
        self,
        code: str,
        language: str = "python",
        context: CodeExecutorContext | None = None,
        **options: Unpack[RunKeywords],
    ) -> dict[str, Any]:
        """Runs a cell as `execute` does, without blocking the event loop."""
        return await asyncio.to_thread(self.execute, code, language, context, **options)

    def get_supported_languages(self) -> list[str]:
        """Returns the usual name of each language that this executor can run."""
        return [PYTHON]

    def is_supported_language(self, language: str) -> bool:
        """Tells whether this executor can run `language`, which may be an alias such as `js`, in any letter case."""
        return canonical(language) in self.get_supported_languages()

    def tool_definition(
        self, languages: str | Iterable[str] | None = None, **details: Unpack[DefinitionKeywords]
    ) -> ToolDefinition:
        """Returns this executor as a tool for a model, with all of its languages unless told which.

        `details` are the keyword arguments of `ToolDefinition`. Raises `UnsupportedLanguageError` for a language that
        this executor cannot run.
        """
        names = ToolDefinition(self.get_supported_languages() if languages is None else languages).languages
        for name in names:
            if not self.is_supported_language(name):
                supported = ", ".join(self.get_supported_languages())
                raise UnsupportedLanguageError(f"This executor cannot run {name!r}. Supported: {supported}.")
        return ToolDefinition([canonical(name) for name in names], **details)

    def session(self, session_id: str, **options: Unpack[SessionKeywords]) -> Session:
        """Returns the typed API of the session that contexts with this id use.

        `options` are the session's own. Raises `UnsupportedError` for an executor that has only `execute`.
        """
        raise UnsupportedError(f"{type(self).__name__} has no session API")

    def async_session(self, session_id: str, **options: Unpack[SessionKeywords]) -> AsyncSession:
        """Returns the same session as `session` does, for async code."""
        raise UnsupportedError(f"{type(self).__name__} has no session API")

    def close(self) -> None:  # noqa: B027
        """Releases whatever the executor holds."""

    async def aclose(self) -> None:
        """Closes the executor without blocking the event loop."""
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class ManagedExecutor(BaseCodeExecutor):
    """An executor whose sessions belong to a `SessionManager`, which is its `manager`."""

    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        self.manager = SessionManager(launcher, **options)
        self._has_own_timeout = not isinstance(options.get("timeout"), DefaultSeconds | None)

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
        table_rows: int = 0,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
        **unknown: Unpack[NoKeywords],
    ) -> dict[str, Any]:
        cell = self.manager._handle.cell(
            code,
            language,
            timeout=timeout,
            atomic=atomic,
            input_files=input_files,
            env=env,
            table_rows=table_rows,
            **unknown,
        )
        session, cell = self._attach(context, cell)
        return blocking_streaming.run(Caller(session), cell, on_stdout, on_stderr).to_dict()

    async def aexecute(
        self,
        code: str,
        language: str = "python",
        context: CodeExecutorContext | None = None,
        *,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
        **options: Unpack[CellKeywords],
    ) -> dict[str, Any]:
        cell = self.manager._handle.cell(code, language, **options)
        session, cell = self._attach(context, cell)
        return (await streaming.run(AsyncCaller(session), cell, on_stdout, on_stderr)).to_dict()

    def get_supported_languages(self) -> list[str]:
        return self.manager._handle.languages.names()

    def is_supported_language(self, language: str) -> bool:
        try:
            self.manager._handle.languages.get(language)
        except UnsupportedLanguageError:
            return False
        return True

    def tool_definition(
        self, languages: str | Iterable[str] | None = None, **details: Unpack[DefinitionKeywords]
    ) -> ToolDefinition:
        pool = self.manager._handle.pool
        if self.manager._handle.is_open:
            pool.expect_code()
        options = pool.options
        tools = "".join(f"\n- {tool.headline()}" for tool in getattr(options, "tools", {}).values())
        if not isinstance(instructions := details.pop("instructions", None) or "", str):
            raise OptionError("Invalid instructions: it should be a string")
        sentences = [instructions, tools and f"Python code can call these, with no import:{tools}"]
        limits = {name: getattr(options, name, None) for name in ("timeout", "max_memory", "network")}
        if limits["max_memory"] == "auto":  # Each node has its own.
            limits["max_memory"] = None
        limits["secrets"] = {name: secret.hosts for name, secret in getattr(options, "secrets", {}).items()}
        environment = pool.environment()
        known = limits | environment.model_dump(exclude={"workspace_paths"})
        known["workspace_path"] = "/mnt/data" if "/mnt/data" in environment.workspace_paths else None
        given: dict[str, Any] = {**known, **details, "instructions": " ".join(filter(None, sentences))}
        return super().tool_definition(languages, **given)

    def session(self, session_id: str, **options: Unpack[SessionKeywords]) -> Session:
        return self.manager.session(session_id, **options)

    def async_session(self, session_id: str, **options: Unpack[SessionKeywords]) -> AsyncSession:
        return AsyncSession(self.manager._handle.session(session_id, **options))

    def close(self) -> None:
        self.manager.close()

    def _longest_timeout(self) -> float:
        """Returns the most that a call can ask for."""
        return math.inf

    def _attach(self, context: CodeExecutorContext | None, cell: Cell) -> tuple[SessionHandle, Cell]:
        """Returns the context's session, and the cell with the context's seeds."""
        if context is None:
            return SessionHandle(self.manager._handle, Target(uuid.uuid4().hex, is_one_off=True)), cell
        if not isinstance(context, CodeExecutorContext):
            raise OptionError(f"Invalid context: it should be a CodeExecutorContext, not {type(context).__name__}")
        context._session = SessionHandle(self.manager._handle, Target(context.session_id, context.working_directory))
        return context._session, dataclasses.replace(cell, seeds=context._seeds)
