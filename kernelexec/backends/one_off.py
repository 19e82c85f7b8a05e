"""The files of a session that ends with its one cell, which reach the caller in the result or not at all."""

import base64
from collections.abc import Awaitable, Callable

from kernelexec.background import offload
from kernelexec.errors import KernelExecError
from kernelexec.models import ExecutionResult
from kernelexec.models.notices import with_notice
from kernelexec.workspace import names

# In base64 this fits a reply that a server keeps for retries.
MAX_BYTES = 90 * 2**20


async def with_files(result: ExecutionResult, read: Callable[[str], Awaitable[bytes]]) -> ExecutionResult:
    """Returns the result with the content of its larger files too, and a notice of those that do not fit."""
    files = {each.path: each for each in result.files}
    room = MAX_BYTES - sum(each.size for each in result.files if each.data is not None)
    wanted = [each for each in result.files if each.data is None and each.change != "deleted"]
    lost = []
    for file in sorted(wanted, key=lambda each: each.size):
        try:
            content = await read(file.path) if file.size <= room else None
        except KernelExecError:
            content = None
        room -= len(content or b"")  # It may have grown, or be a link to a larger one.
        if content is None or room < 0:
            lost.append(file.path)
        else:
            data = await offload(base64.b64encode, content)
            files[file.path] = file.model_copy(update={"size": len(content), "data": data.decode()})
    if lost:
        result = with_notice(result, "files", _describe_loss(lost))
    return result.model_copy(update={"files": list(files.values())}) if wanted else result


def _describe_loss(paths: list[str]) -> str:
    return (
        f"A call with no context returns up to {MAX_BYTES >> 20} MB of regular files. These were deleted with its "
        f"session: {names.quote_all(paths)}. To keep them, give the call a context, and fetch them with the session's "
        "read_file."
    )
