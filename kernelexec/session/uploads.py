"""Tells the model of the files that the host has put into the workspace, and of what it takes to read them."""

import contextlib
from collections.abc import Mapping
from itertools import zip_longest

from kernelexec.background import offload
from kernelexec.errors import WorkspaceError
from kernelexec.kernel import requests
from kernelexec.kernel.connection import Kernel
from kernelexec.models import FileStatus
from kernelexec.models.files import Arrival
from kernelexec.models.notices import Notice
from kernelexec.workspace import Folder, names

_WORKER = "uploads"
_MOST_NAMED = 20
_MOST_SECONDS = 5
_LEAST_FREE_BYTES = 80 * 2**20  # The worker holds itself to less.
_LEADS = {"new": "New in the working directory", "replaced": "Replaced by a new upload"}


async def announce(
    uploads: Mapping[str, Arrival], folder: Folder, kernel: Kernel, code: str, timeout: float
) -> list[Notice]:
    """Returns the notices for the cell that comes next. A new file that it names and can read as usual needs none."""
    statuses = await offload(_look_at, folder, sorted(uploads, key=lambda path: path not in code))
    named = list(statuses)[:_MOST_NAMED]
    texts = await _describe(kernel, named, min(timeout, _MOST_SECONDS)) if named else []
    ways = dict(zip_longest(named, texts[: len(named)], fillvalue=""))
    notices = []
    for arrival, lead in _LEADS.items():
        paths = [path for path in statuses if uploads[path] == arrival]
        paths = [path for path in paths if arrival == "replaced" or ways.get(path) or path not in code]
        parts = [_one_file(path, statuses[path], ways[path]) for path in paths if path in ways]
        if more := len(paths) - len(parts):
            parts.append(f"and {more:,} more" if parts else f"{more:,} more")
        if parts:
            notices.append(Notice("added_files", f"{lead}: {', '.join(parts)}."))
    return notices


def _look_at(folder: Folder, paths: list[str]) -> dict[str, FileStatus]:
    statuses = {}
    for path in paths:
        with contextlib.suppress(WorkspaceError):  # It has gone again.
            statuses[path] = folder.status(path)
    return statuses


async def _describe(kernel: Kernel, paths: list[str], seconds: float) -> list[str]:
    """Has the files parsed in the sandbox, since anyone may have made them. After a fault there are fewer texts."""
    if kernel.max_memory - (await kernel.guard.state_size() or 0) < _LEAST_FREE_BYTES:
        return []  # Going past the limit would kill the largest process, which has the variables.
    request = requests.DescribeFiles([names.unescape(path) for path in paths])
    answer = await kernel.request(request, _WORKER, seconds, on_output=lambda warning: None)
    await kernel.request(requests.Replace(None), _WORKER, _MOST_SECONDS)
    return answer.reply.texts


def _one_file(path: str, status: FileStatus, way: str) -> str:
    size = _size(status.size) if status.kind == "file" else status.kind
    return f"{names.quote(path)} ({size}; {way})" if way else f"{names.quote(path)} ({size})"


def _size(size: int) -> str:
    if size < 2**10:
        return f"{size} B"
    return f"{size / 2**10:.0f} KB" if size < 2**20 else f"{size / 2**20:,.1f} MB"
