"""From the chunks of a request to a cell, and from its result to chunks."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError

from kernelexec.api.sessions import AsyncSession
from kernelexec.errors import LimitError, WorkspaceError
from kernelexec.models import ExecutionResult, FileChange
from kernelexec.models.outcome import finding_lines, notices_without_added_files
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.vertex.messages import Chunk, Code
from kernelexec.workspace import names

MAX_FILE_BYTES = 100 * 2**20
"""The files of one request, or of one response, may take this much."""

_UNCAUGHT_EXCEPTION = 106
_MOST_NAMED_FILES = 10

Output = dict[str, Any]


@dataclass
class Inputs:
    code: str | None = None
    files: dict[str, bytes | str] = field(default_factory=dict)

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Self:
        inputs = cls()
        for chunk in chunks:
            if chunk.file_name is not None:
                inputs.files[_path(chunk.file_name)] = chunk.data
            elif inputs.code is None:
                inputs.code = _code(chunk.data)
            else:
                raise Refusal(400, "Only one input can hold code. Each of the others needs a file_name attribute.")
        if sum(map(len, inputs.files.values())) > MAX_FILE_BYTES:
            raise Refusal(413, f"The files of one request can take {MAX_FILE_BYTES >> 20} MB.")
        return inputs


async def execute(session: AsyncSession, inputs: Inputs, language: str, timeout: float) -> list[Output]:
    if inputs.code is None:
        for path, content in inputs.files.items():
            await session.write_file(path, content)
        return [_report(ExecutionResult(), [])]
    result = await session.run(inputs.code, language, timeout=timeout, input_files=inputs.files)
    files, left_out = await _files(session, result)
    # The client has sent those files, and tells its model of them itself.
    notices = finding_lines(result) + notices_without_added_files(result)
    if left_out:
        listed = ", ".join(left_out[:_MOST_NAMED_FILES]) + (", ..." if len(left_out) > _MOST_NAMED_FILES else "")
        limit = f"A response holds regular files of {MAX_FILE_BYTES >> 20} MB in all"
        notices.append(f"{limit}, so these stay in the sandbox: {listed}")
    return [_report(result, notices), *files]


def _path(file_name: bytes) -> str:
    try:
        return "/".join(names.split(file_name.decode()))
    except UnicodeDecodeError:
        raise Refusal(400, "A file_name has to be UTF-8 text, in base64.") from None


def _code(data: bytes) -> str:
    try:
        return Code.model_validate_json(data).code
    except ValidationError:
        raise Refusal(400, 'An input without a file_name has to hold JSON of the form {"code": "..."}.') from None


def _report(result: ExecutionResult, notices: list[str]) -> Output:
    out, err = _join(result.background_output, result.output), result.errors
    # ADK takes any msg_err for a failure, and then shows its model nothing else.
    if err:
        err = _join(err, *notices)
    else:
        out = _join(out, *notices)
    raised = result.status == "error" and result.error is not None and result.exit_code == 1
    report = {"msg_out": out, "msg_err": err, "exit_status_int": _UNCAUGHT_EXCEPTION if raised else result.exit_code}
    return {"mimeType": "application/json", "data": _encode(json.dumps(report).encode())}


def _join(*texts: str) -> str:
    """Joins texts so that each begins on a line of its own."""
    *earlier, last = [text for text in texts if text] or [""]
    return "".join(text.removesuffix("\n") + "\n" for text in earlier) + last


async def _files(session: AsyncSession, result: ExecutionResult) -> tuple[list[Output], list[str]]:
    """Returns the charts and then the written files that fit, and the paths of those that do not."""
    written = [file for file in result.files if file.change != "deleted"]
    in_files = {file.data for file in written}
    charts = [image for image in result.images if image.data not in in_files]
    outputs = []
    for number, image in enumerate(charts, 1):
        name = f"chart_{result.execution_count}_{number}.{image.mime_type.removeprefix('image/')}"
        outputs.append(_file(name, image.mime_type, image.data))
    room = MAX_FILE_BYTES - sum(len(image.data) * 3 // 4 for image in charts)
    left_out = []
    for file in written:
        content = await _content(session, file) if file.size <= room else None
        if content is None or len(content) > room:
            left_out.append(file.path)
        else:
            room -= len(content)
            outputs.append(_file(file.path, file.mime_type, _encode(content)))
    return outputs, left_out


async def _content(session: AsyncSession, file: FileChange) -> bytes | None:
    if file.data is not None:
        return base64.b64decode(file.data)
    try:
        return await session.read_file(file.path)
    except (WorkspaceError, LimitError):
        return None


def _file(name: str, mime_type: str, data: str) -> Output:
    return {"mimeType": mime_type, "data": data, "metadata": {"attributes": {"file_name": _encode(name.encode())}}}


def _encode(content: bytes) -> str:
    return base64.b64encode(content).decode()
