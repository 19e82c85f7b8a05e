"""File tools that cannot leave their directory."""

import asyncio
import inspect
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from kernelexec.adapters.agkit.operations import OPERATIONS, Operation
from kernelexec.adapters.agkit.results import ToolResult
from kernelexec.errors import KernelExecError, OptionError
from kernelexec.options import AbsolutePath, Arguments
from kernelexec.workspace.folder import Folder


class LocalFileOperator:
    """This machine's files."""

    def open(self, directory: Path) -> Folder:
        directory.mkdir(parents=True, exist_ok=True)
        return Folder(directory)


class _Context(Arguments):
    working_directory: AbsolutePath
    fs_operator: LocalFileOperator = Field(default_factory=LocalFileOperator)


class FileTool:
    """One of a `FilesystemToolkit`'s tools."""

    def __init__(self, name: str, folder: Folder, lock: threading.Lock) -> None:
        self._operation = OPERATIONS[name]
        self._folder = folder
        self._lock = lock
        self.name = name
        self.description = inspect.getdoc(self._operation)
        self.schema = self._operation.model_json_schema()

    async def execute(self, arguments: Mapping[str, Any] | str) -> ToolResult[dict[str, Any]]:
        """Serves a model's call, given as a mapping or as JSON. Whatever is wrong with it is a failed result."""
        try:
            return ToolResult(True, await asyncio.to_thread(self._apply, self._read(arguments)))
        except (KernelExecError, OSError) as error:
            return ToolResult(False, {}, str(error))

    invoke = execute

    def _read(self, arguments: object) -> Operation:
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments, strict=False)
            except (ValueError, RecursionError) as error:
                raise OptionError(f"The arguments are not valid JSON: {error}") from None
        names = self._operation.model_fields
        if not isinstance(arguments, Mapping) or any(name not in names for name in arguments):
            raise OptionError(f"The arguments should be a JSON object with no keys but {', '.join(names)}")
        return self._operation.check(**{name: value for name, value in arguments.items() if value is not None})

    def _apply(self, operation: Operation) -> dict[str, Any]:
        with self._lock:  # Or one of two parallel edits to a file would be lost.
            return operation.apply(self._folder)


class FilesystemToolkit:
    """Tools for the files beneath `context["working_directory"]`, which is made if it is missing."""

    def __init__(self, name: str = "filesystem", *, context: Mapping[str, Any]) -> None:
        if not isinstance(context, Mapping):
            raise OptionError("Invalid context: it should be a mapping with a working_directory")
        checked = _Context.check(**context)
        try:
            folder = checked.fs_operator.open(checked.working_directory)
        except OSError as error:
            raise OptionError(f"Invalid working_directory: {error}") from None
        self.name = name
        lock = threading.Lock()
        self._tools = [FileTool(tool_name, folder, lock) for tool_name in OPERATIONS]

    def get_tools(self) -> list[FileTool]:
        return list(self._tools)
