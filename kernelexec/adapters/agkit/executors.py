"""Executors as AG-Kit has them: each is a tool, with one session."""

import inspect
import io
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, Unpack

from kernelexec.adapters.agkit.results import Execution, OutputMessage, ToolResult
from kernelexec.adapters.tool import CodeTool, SessionId
from kernelexec.api import executors
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.keywords import AgKitKeywords
from kernelexec.errors import OptionError
from kernelexec.options import Arguments, Environment, Seconds

MAX_LINE_CHARS = 1_000_000

LineCallback = Callable[[OutputMessage], object]


class _KitSettings(Arguments):
    timeout_ms: Seconds | None
    envs: Environment | None
    on_stdout: LineCallback | None
    on_stderr: LineCallback | None


class _ExecutorTool:
    _make_executor: ClassVar[Callable[..., BaseCodeExecutor]]

    def __init__(
        self,
        *,
        timeout_ms: float | None = None,
        envs: Mapping[str, str] | None = None,
        on_stdout: LineCallback | None = None,
        on_stderr: LineCallback | None = None,
        working_directory: str | os.PathLike[str] | None = None,
        session_id: SessionId = None,
        **options: Unpack[AgKitKeywords],
    ) -> None:
        """Makes an executor with one session.

        The callbacks may be plain or async functions. `options` go to the kernelexec executor.
        """
        _KitSettings.check(timeout_ms=timeout_ms, envs=envs, on_stdout=on_stdout, on_stderr=on_stderr)
        passed: dict[str, Any] = dict(options)
        for given, name, value in (("timeout_ms", "timeout", timeout_ms and timeout_ms / 1000), ("envs", "env", envs)):
            if value is not None:
                if name in options:
                    raise OptionError(f"Give {given} or {name}, not both")
                passed[name] = value
        if working_directory is not None:
            passed["working_directory"] = working_directory
        self.executor = type(self)._make_executor(**passed)
        self._tool = CodeTool(self.executor, session_id=session_id, max_images=0)
        self._callbacks = {"on_stdout": on_stdout, "on_stderr": on_stderr}
        self.name, self.description, self.schema = self._tool.name, self._tool.description, self._tool.parameters

    async def execute(self, arguments: Mapping[str, Any] | str) -> ToolResult[Execution]:
        """Runs `{"language": ..., "code": ...}`. Bad arguments and failed cells are results too."""
        streams = {name: _Lines(call, name == "on_stderr") for name, call in self._callbacks.items() if call}
        callbacks: dict[str, Any] = {name: lines.feed for name, lines in streams.items()}
        reply = await self._tool.arun(arguments, None, **callbacks)
        for lines in streams.values():
            await lines.finish()
        if reply.result is None:
            return ToolResult(False, Execution(), reply.text.removeprefix("Error: "))
        error = (reply.result.errors or reply.text) if reply.is_error else None
        return ToolResult(not reply.is_error, Execution.of(reply.result), error)

    invoke = execute

    async def close(self) -> None:
        """Ends the session and its kernel."""
        await self.executor.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _sandboxed(api_key: str | None = None, **options: Any) -> BaseCodeExecutor:
    if api_key is not None:
        return executors.E2BCodeExecutor(api_key, **options)
    for name in ("api_url", "sandbox_url"):
        if options.pop(name, None) is not None:
            raise OptionError(f"{name} is for E2B, which needs an api_key too")
    return executors.open_by_name("builtin", **options)


class BuiltInCodeExecutor(_ExecutorTool):
    """Runs code in a sandbox on this machine, or given an `api_key` (and `api_url`, `sandbox_url`) in E2B's."""

    _make_executor = _sandboxed


class UnsafeLocalCodeExecutor(_ExecutorTool):
    """Runs code with no isolation. Use it only for trusted code."""

    _make_executor = executors.UnsafeLocalCodeExecutor


class _Lines:
    """Turns text that arrives in arbitrary pieces into whole lines."""

    def __init__(self, callback: LineCallback, is_stderr: bool) -> None:
        self._callback = callback
        self._is_stderr = is_stderr
        self._line = io.StringIO()

    async def feed(self, text: str) -> None:
        *whole, rest = text.split("\n")
        for piece in whole:
            self._line.write(piece)
            await self._send()
        self._line.write(rest)
        if self._line.tell() > MAX_LINE_CHARS:
            await self._send()

    async def finish(self) -> None:
        if self._line.tell():
            await self._send()

    async def _send(self) -> None:
        line, self._line = self._line.getvalue(), io.StringIO()
        returned = self._callback(OutputMessage(line.removesuffix("\r"), self._is_stderr))
        if inspect.isawaitable(returned):
            await returned
