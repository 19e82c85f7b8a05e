"""File tools that cannot leave their directory. The model reads each `FileCall`'s docstring."""

import asyncio
import inspect
import io
import json
import posixpath
import threading
from abc import abstractmethod
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import Field

from kernelexec.adapters.agkit.results import ToolResult
from kernelexec.errors import KernelExecError, LimitError, OptionError, WorkspaceError
from kernelexec.models import FileInfo
from kernelexec.options import AbsolutePath, Arguments
from kernelexec.workspace.folder import Folder
from kernelexec.workspace.names import quote

MAX_TEXT_BYTES = 20_000_000
MAX_READ_CHARS = 100_000
MAX_SEARCHED_BYTES = 1_000_000_000
MAX_ENTRIES = 1000
MAX_MATCH_CHARS = 300


class FileCall(Arguments):
    @abstractmethod
    def apply(self, folder: Folder) -> dict[str, Any]: ...


class _OnFile(FileCall):
    path: str = Field(description="Relative to the working directory.")


class _OnFiles(FileCall):
    path: str = Field(".", description="A directory or a file, relative to the working directory.")
    glob: str = Field("*", max_length=1000, description="A pattern for names or paths, such as *.py.")

    def select(self, folder: Folder) -> list[FileInfo]:
        base = posixpath.normpath(self.path)
        files = [file for file in folder.list() if base == "." or f"{file.path}/".startswith(f"{base}/")]
        if not files and base != ".":
            raise WorkspaceError(f"The working directory has no files at {quote(self.path)}. Use a relative path.")
        glob = self.glob.removeprefix("**/")
        return [file for file in files if fnmatchcase(file.path, glob) or fnmatchcase(file.path, f"*/{glob}")]


class ReadFileCall(_OnFile):
    """Reads a text file. If next_offset is not null, there is more to read from there."""

    offset: int = Field(0, ge=0, description="How many characters to skip.")

    def apply(self, folder: Folder) -> dict[str, Any]:
        text, end = _read_text(folder, self.path), self.offset + MAX_READ_CHARS
        return {"path": self.path, "content": text[self.offset : end], "next_offset": end if end < len(text) else None}


class WriteFileCall(_OnFile):
    """Makes or replaces a text file, and any directories that it needs."""

    content: str

    def apply(self, folder: Folder) -> dict[str, Any]:
        folder.write(self.path, self.content)
        return {"path": self.path, "size": len(self.content.encode())}


class EditFileCall(_OnFile):
    """Replaces exact text in a file. The text must occur once, unless replace_all is true."""

    old_text: str = Field(min_length=1)
    new_text: str
    replace_all: bool = False

    def apply(self, folder: Folder) -> dict[str, Any]:
        # An edit keeps any byte order mark.
        text, old, new = _read_text(folder, self.path, "utf-8"), self.old_text, self.new_text
        if text.count("\r\n") == text.count("\n") > 0:  # Models write LF whatever the file has.
            old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
        count = text.count(old)
        if not count:
            raise OptionError(f"old_text is not in {quote(self.path)}. Read the file and copy the text exactly.")
        if count > 1 and not self.replace_all:
            raise OptionError(f"old_text is in {quote(self.path)} {count} times. Give more of it, or set replace_all.")
        if len(text) + count * (len(new) - len(old)) > MAX_TEXT_BYTES:
            raise LimitError(f"The edit would take {quote(self.path)} over the limit of {MAX_TEXT_BYTES:,} bytes.")
        folder.write(self.path, text.replace(old, new))
        return {"path": self.path, "replacements": count}


class DeleteFileCall(_OnFile):
    """Removes a file, if it is there."""

    def apply(self, folder: Folder) -> dict[str, Any]:
        folder.remove(self.path)
        return {"path": self.path}


class ListFilesCall(_OnFiles):
    """Lists files at any depth, with their sizes in bytes."""

    def apply(self, folder: Folder) -> dict[str, Any]:
        files = self.select(folder)
        listed = [{"path": file.path, "size": file.size} for file in files[:MAX_ENTRIES]]
        return {"files": listed, "truncated": len(files) > MAX_ENTRIES}


class SearchFilesCall(_OnFiles):
    """Finds the lines of text files that hold some text, in any letter case."""

    text: str = Field(min_length=1, description="Plain text, not a regular expression.")

    def apply(self, folder: Folder) -> dict[str, Any]:
        matches: list[dict[str, Any]] = []
        found = {"matches": matches, "skipped": 0, "truncated": True}
        wanted, skipped, room = self.text.casefold(), 0, MAX_SEARCHED_BYTES
        for file in self.select(folder):
            if room < 0:
                return found
            room -= min(file.size, MAX_TEXT_BYTES)
            try:
                text = _read_text(folder, file.path)
            except (WorkspaceError, LimitError):
                found["skipped"] = skipped = skipped + 1
                continue
            for number, line in enumerate(io.StringIO(text, newline=None), 1):
                if wanted in line.casefold():
                    if len(matches) == MAX_ENTRIES:
                        return found
                    matches.append({"path": file.path, "line": number, "text": line.rstrip("\n")[:MAX_MATCH_CHARS]})
        return found | {"truncated": False}


FILE_CALLS: dict[str, type[FileCall]] = {
    "read_file": ReadFileCall,
    "write_file": WriteFileCall,
    "edit_file": EditFileCall,
    "delete_file": DeleteFileCall,
    "list_files": ListFilesCall,
    "search_files": SearchFilesCall,
}


def _read_text(folder: Folder, path: str, encoding: str = "utf-8-sig") -> str:
    with folder.open_read(path) as file:
        size = file.seek(0, io.SEEK_END)
        if size > MAX_TEXT_BYTES:
            raise LimitError(f"The file {quote(path)} has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}. Use code.")
        file.seek(0)
        try:
            return file.read(size).decode(encoding)
        except UnicodeDecodeError:
            raise WorkspaceError(f"The file {quote(path)} is not UTF-8 text. Open it with code.") from None


class LocalFileOperator:
    """This machine's files."""

    def open(self, directory: Path) -> Folder:
        """Returns access to the files beneath `directory`, which is created if it is missing."""
        directory.mkdir(parents=True, exist_ok=True)
        return Folder(directory)


class _ToolkitContext(Arguments):
    working_directory: AbsolutePath
    fs_operator: LocalFileOperator = Field(default_factory=LocalFileOperator)


class FileTool:
    """One of a `FilesystemToolkit`'s tools."""

    def __init__(self, name: str, folder: Folder, lock: threading.Lock) -> None:
        self._call = FILE_CALLS[name]
        self._folder = folder
        self._lock = lock
        self.name = name
        self.description = inspect.getdoc(self._call)
        self.schema = self._call.model_json_schema()

    async def execute(self, arguments: Mapping[str, Any] | str) -> ToolResult[dict[str, Any]]:
        """Serves a model's call, given as a mapping or as JSON. Whatever is wrong with it is a failed result."""
        try:
            return ToolResult(True, await asyncio.to_thread(self._apply, self._read(arguments)))
        except (KernelExecError, OSError) as error:
            return ToolResult(False, {}, str(error))

    invoke = execute

    def _read(self, arguments: object) -> FileCall:
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments, strict=False)
            except (ValueError, RecursionError) as error:
                raise OptionError(f"The arguments are not valid JSON: {error}") from None
        names = self._call.model_fields
        if not isinstance(arguments, Mapping) or any(name not in names for name in arguments):
            raise OptionError(f"The arguments should be a JSON object with no keys but {', '.join(names)}")
        return self._call.check(**{name: value for name, value in arguments.items() if value is not None})

    def _apply(self, call: FileCall) -> dict[str, Any]:
        with self._lock:  # Or one of two parallel edits to a file would be lost.
            return call.apply(self._folder)


class FilesystemToolkit:
    """Tools for the files beneath `context["working_directory"]`, which is made if it is missing."""

    def __init__(self, name: str = "filesystem", *, context: Mapping[str, Any]) -> None:
        if not isinstance(context, Mapping):
            raise OptionError("Invalid context: it should be a mapping with a working_directory")
        checked = _ToolkitContext.check(**context)
        try:
            folder = checked.fs_operator.open(checked.working_directory)
        except OSError as error:
            raise OptionError(f"Invalid working_directory: {error}") from None
        self.name = name
        lock = threading.Lock()
        self._tools = [FileTool(tool_name, folder, lock) for tool_name in FILE_CALLS]

    def get_tools(self) -> list[FileTool]:
        """Returns the tools that read, write, edit, delete, list and search files."""
        return list(self._tools)
