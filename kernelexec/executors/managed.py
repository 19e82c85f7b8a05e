"""An executor whose sessions are kept by a `SessionManager`."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from kernelexec import background
from kernelexec.backend.cell import Cell, InputFiles
from kernelexec.backend.service import Service
from kernelexec.errors import OptionError, UnsupportedLanguageError
from kernelexec.executors.base import BaseCodeExecutor
from kernelexec.executors.context import CodeExecutorContext
from kernelexec.launchers import Launcher
from kernelexec.sessions import AsyncSession, Session, SessionManager, asynchronous, blocking
from kernelexec.sessions.blocking import TextCallback
from kernelexec.sessions.handles import SessionHandle
from kernelexec.tool_definition import ToolDefinition


class ManagedExecutor(BaseCodeExecutor):
    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        self.manager = SessionManager(launcher, **options)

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
        **unknown: object,
    ) -> dict[str, Any]:
        cell = self.manager._handle.cell(code, language, timeout, atomic, input_files, env, **unknown)
        session = self._attach(context, cell)
        try:
            return blocking.run_cell(session, cell, on_stdout, on_stderr).to_dict()
        finally:
            if context is None:
                session.close().result()

    async def aexecute(
        self,
        code: str,
        language: str = "python",
        context: CodeExecutorContext | None = None,
        *,
        on_stdout: TextCallback | None = None,
        on_stderr: TextCallback | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        cell = self.manager._handle.cell(code, language, **options)
        session = self._attach(context, cell)
        try:
            return (await asynchronous.run_cell(session, cell, on_stdout, on_stderr)).to_dict()
        finally:
            if context is None:
                await background.wait(session.close())

    def get_supported_languages(self) -> list[str]:
        return self.manager._handle.languages.names()

    def is_supported_language(self, language: str) -> bool:
        try:
            self.manager._handle.languages.get(language)
        except UnsupportedLanguageError:
            return False
        return True

    def tool_definition(self, languages: str | Iterable[str] | None = None, **details: Any) -> ToolDefinition:
        pool = self.manager._handle.pool
        options = pool.options
        tools = "".join(f"\n- {tool.headline()}" for tool in getattr(options, "tools", {}).values())
        sentences = [details.pop("instructions", ""), tools and f"Python code can call these, with no import:{tools}"]
        limits = {name: getattr(options, name, None) for name in ("timeout", "max_memory", "network")}
        details = limits | dict(pool.environment()) | details
        return super().tool_definition(languages, **details, instructions=" ".join(filter(None, sentences)))

    def session(self, session_id: str) -> Session:
        return self.manager.session(session_id)

    def async_session(self, session_id: str) -> AsyncSession:
        return AsyncSession(SessionHandle(self.manager._handle, session_id))

    def close(self) -> None:
        self.manager.close()

    def _attach(self, context: CodeExecutorContext | None, cell: Cell) -> SessionHandle:
        if context is None:
            return SessionHandle(self.manager._handle, uuid.uuid4().hex, durable=False)
        if not isinstance(context, CodeExecutorContext):
            raise OptionError(f"Invalid context: it should be a CodeExecutorContext, not {type(context).__name__}")
        cell.seeds = context._seeds
        context._session = SessionHandle(self.manager._handle, context.session_id, context.working_directory)
        return context._session
