"""The tools that act on a session. Each class is a call's arguments, and its docstring is read by the model."""

import asyncio
import base64
import zlib
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from kernelexec.adapters.tool import ToolReply
from kernelexec.api.sessions import AsyncSession
from kernelexec.errors import LimitError, OptionError
from kernelexec.models import ExecutionResult, Image
from kernelexec.models.base import from_base64
from kernelexec.models.presenting import pictures
from kernelexec.models.presenting.providers import MAX_IMAGES, for_model
from kernelexec.models.presenting.text import MAX_CHARS
from kernelexec.options import Arguments, CheckpointName

MAX_FILE_BYTES = 10 * 2**20

_LIMIT = f"{MAX_FILE_BYTES >> 20} MB"
_LEAST_ROOM = 1000
_USE_CODE = "Use code for larger files."
_PICTURE_STARTS = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_Path = Annotated[str, Field(description="Relative to the session's working directory.")]


class SessionTool(Arguments):
    read_only: ClassVar[bool] = False

    @classmethod
    def read(cls, arguments: dict[str, Any]) -> Self:
        for name in arguments:
            if name not in cls.model_fields:
                known = ", ".join(["session_id", *cls.model_fields])
                raise OptionError(f"Unknown argument {name[:50]!r}: the arguments are {known}")
        return cls.check(**arguments)

    @classmethod
    def parameters(cls) -> dict[str, Any]:
        """Returns the JSON schema, without the titles that would only lengthen the model's context."""
        schema = cls.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        schema.pop("description", None)
        return schema

    @abstractmethod
    async def serve(self, session: AsyncSession) -> ToolReply: ...


class UndoTool(SessionTool):
    """Takes back the session's last cells, so that its Python variables are as they were before them.
    Effects outside the session, such as changes to the user's folders, stay."""

    steps: Annotated[int, Field(gt=0, description="How many cells to take back.")] = 1

    async def serve(self, session: AsyncSession) -> ToolReply:
        await session.undo(self.steps)
        return ToolReply("Undid the last cell." if self.steps == 1 else f"Undid the last {self.steps} cells.")


class CheckpointTool(SessionTool):
    """Keeps the session's variables and files under a name. Use it after slow loading, or before a risky change."""

    name: CheckpointName

    async def serve(self, session: AsyncSession) -> ToolReply:
        info = await session.checkpoint(self.name)
        lacks = f" Its copy on disk is not whole. {' '.join(info.notices)}" if info.notices else ""
        return ToolReply(f"Made checkpoint {self.name!r}.{lacks}")


class RestoreTool(SessionTool):
    """Takes the session's variables back to a checkpoint, which can be restored again later. Effects outside the
    session, such as changes to the user's folders, stay."""

    name: CheckpointName

    async def serve(self, session: AsyncSession) -> ToolReply:
        await session.restore(self.name)
        return ToolReply(f"Restored checkpoint {self.name!r}.")


class RestartTool(SessionTool):
    """Stops any running cell and clears the session's variables and imports. Its files stay."""

    async def serve(self, session: AsyncSession) -> ToolReply:
        await session.restart()
        return ToolReply("The session was restarted. Its variables are gone, and its files are kept.")


class DescribeTool(SessionTool):
    """Summarizes what the session holds now: its variables and its files."""

    read_only = True

    async def serve(self, session: AsyncSession) -> ToolReply:
        return ToolReply(await session.describe())


class ScriptTool(SessionTool):
    """Gives a plain Python program that makes one result again, without the dead ends. Use it to show how an answer
    was reached. Give exactly one of `variable`, `file` and `cell`."""

    variable: str | None = None
    file: _Path | None = None
    cell: Annotated[int | None, Field(description="A cell's number, for its output and charts.")] = None

    async def serve(self, session: AsyncSession) -> ToolReply:
        code = (await session.script(variable=self.variable, file=self.file, cell=self.cell)).code
        if len(code) <= MAX_CHARS:
            return ToolReply(code)
        path = f"script-{zlib.crc32(code.encode()):08x}.py"  # A program with a part cut out would be a wrong one.
        await session.write_file(path, code)
        return ToolReply(f"The script has {len(code):,} characters, so it was saved as {path}.")


class RerunTool(SessionTool):
    """Runs again just the cells that a replaced upload can affect, so that every variable and file is up to date.
    With `cell` and `code` it first replaces that cell, as when the user changes a definition. If a cell fails, nothing
    changes. `script` and `describe_session` show the cells' numbers."""

    cell: int | None = None
    code: Annotated[str | None, Field(description="All of the cell's new code.")] = None
    repeat_effects: Annotated[bool, Field(description="Lets cells use the network or write to mounts again.")] = False

    async def serve(self, session: AsyncSession) -> ToolReply:
        if (self.cell is None) != (self.code is None):
            raise OptionError("Give both `cell` and `code`, or neither")
        edits = {} if self.cell is None else {self.cell: self.code or ""}
        results = await session.rerun(edits, repeat_effects=self.repeat_effects)
        return await asyncio.to_thread(_describe_rerun, results)


def _describe_rerun(results: list[ExecutionResult]) -> ToolReply:
    """The last cells have the answers, so they are the first to get room."""
    texts, images, room = list[str](), list[Image](), MAX_CHARS
    for result in reversed(results):
        if room < _LEAST_ROOM:
            texts.append(f"[{len(results) - len(texts):,} earlier cells ran too]")
            break
        text, shown = for_model(result, max_chars=room // 2, max_images=MAX_IMAGES - len(images))
        texts.append(f"Cell {result.execution_count}:\n{text.rstrip()}")
        images[:0], room = shown, room - len(texts[-1])
    return ToolReply("\n\n".join(reversed(texts)) or "No cell had to run: the session is up to date.", images)


class ReadFileTool(SessionTool):
    __doc__ = f"""Reads a file of up to {_LIMIT} from the session's working directory. A PNG, JPEG, GIF or WebP comes
    back as an image, and UTF-8 text {MAX_CHARS:,} characters at a time. Read other files with code."""

    read_only = True
    path: _Path
    encoding: Annotated[Literal["auto", "base64"], Field(description="base64 gives all of any file's bytes.")] = "auto"
    offset: Annotated[int, Field(ge=0, description="For text, the number of characters to skip.")] = 0

    async def serve(self, session: AsyncSession) -> ToolReply:
        if (size := (await session.file_info(self.path)).size) > MAX_FILE_BYTES:
            raise LimitError(
                f"The file {self.path!r:.300} has {size:,} bytes, which is over the limit of {_LIMIT}. {_USE_CODE}"
            )
        content = await session.read_file(self.path)
        if not content:
            return ToolReply("[The file is empty]")
        is_picture = content.startswith(_PICTURE_STARTS) or (content[:4], content[8:12]) == (b"RIFF", b"WEBP")
        if self.encoding == "auto" and not is_picture:
            return ToolReply(self._page_of(self._decode(content)))
        if self.offset:
            raise OptionError("An offset goes only with text, not with an image or base64")
        data = base64.b64encode(content).decode()
        return ToolReply(data) if self.encoding == "base64" else await asyncio.to_thread(self._show, data)

    def _decode(self, content: bytes) -> str:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = None
        if text is None or "\0" in text:
            raise OptionError(f'{self.path!r} is not UTF-8 text. Read it with code, or with encoding="base64"')
        return text

    def _page_of(self, text: str) -> str:
        if self.offset >= len(text):
            raise OptionError(f"Nothing is at offset {self.offset}: {self.path!r} has {len(text)} characters")
        end = self.offset + MAX_CHARS
        more = f"\n[{len(text) - end:,} more characters: read on with offset={end}]" if end < len(text) else ""
        return text[self.offset : end] + more

    def _show(self, data: str) -> ToolReply:
        try:
            mime_type, content, (width, height) = pictures.make_portable(data, (0, 0))
        except pictures.UnusableImageError as error:
            raise OptionError(f'The image {self.path!r} {error}. encoding="base64" gives its bytes') from None
        image = Image(mime_type=mime_type, data=base64.b64encode(content).decode(), width=width, height=height)
        return ToolReply(f"{self.path} is attached as an image.", [image])


class WriteFileTool(SessionTool):
    __doc__ = f"Creates or replaces a file of up to {_LIMIT} in the session's working directory, with its folders."

    path: _Path
    content: str
    encoding: Annotated[Literal["text", "base64"], Field(description="Text is saved as UTF-8.")] = "text"

    async def serve(self, session: AsyncSession) -> ToolReply:
        try:
            content = self.content.encode() if self.encoding == "text" else from_base64(self.content)
        except ValueError as error:
            raise OptionError(f"The content is not valid {self.encoding}: {error}") from None
        if len(content) > MAX_FILE_BYTES:
            raise LimitError(f"The content has {len(content):,} bytes, over the limit of {_LIMIT}. {_USE_CODE}")
        await session.write_file(self.path, content)
        return ToolReply(f"Wrote {len(content):,} bytes to {self.path}.")


CALLS: dict[str, type[SessionTool]] = {
    "undo": UndoTool,
    "checkpoint": CheckpointTool,
    "restore": RestoreTool,
    "restart": RestartTool,
    "describe_session": DescribeTool,
    "script": ScriptTool,
    "rerun": RerunTool,
    "read_file": ReadFileTool,
    "write_file": WriteFileTool,
}
