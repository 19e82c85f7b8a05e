"""The file calls other than reading and writing: listing, moving, removing and watching."""

import asyncio
import contextlib
import posixpath
import secrets
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from fastapi import APIRouter
from pydantic import NonNegativeInt

from kernelexec.errors import WorkspaceFileExistsError, WorkspaceFileNotFoundError
from kernelexec.models.files import DirectoryEntry
from kernelexec.operations import files
from kernelexec.servers.http.e2b.connect import ConnectMessage, Methods, Replies, Reply, SandboxCall
from kernelexec.servers.http.e2b.paths import absolute, in_session
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

MAX_WATCHERS = 32
ATTRIBUTE_PREFIX = "e2b."
"""A file's metadata is in the extended attributes whose names begin with this."""
_WATCH_SECONDS = 0.2
_TYPES = {"directory": ("FILE_TYPE_DIRECTORY", stat.S_IFDIR), "link": ("FILE_TYPE_SYMLINK", stat.S_IFLNK)}


class _PathRequest(ConnectMessage):
    path: str = ""


class _ListDir(_PathRequest):
    depth: NonNegativeInt = 1


class _Move(ConnectMessage):
    source: str
    destination: str


class _WatchRequest(_PathRequest):
    recursive: bool = False
    include_entry: bool = False


class _OnWatcher(ConnectMessage):
    watcher_id: str


def make_router(service: Service) -> APIRouter:
    methods = Methods(service, "filesystem.Filesystem")
    methods.unary("Stat", _PathRequest, _stat)
    methods.unary("ListDir", _ListDir, _list)
    methods.unary("MakeDir", _PathRequest, _make)
    methods.unary("Move", _Move, _move)
    methods.unary("Remove", _PathRequest, _remove)
    methods.streaming("WatchDir", _WatchRequest, _watch)
    methods.unary("CreateWatcher", _WatchRequest, _create_watcher)
    methods.unary("GetWatcherEvents", _OnWatcher, _get_events)
    methods.unary("RemoveWatcher", _OnWatcher, _remove_watcher)
    return methods.router


async def _stat(call: SandboxCall, wanted: _PathRequest) -> Reply:
    (entry,) = await _entries(call, wanted.path, 0)
    return {"entry": _describe(wanted.path, entry)}


async def _list(call: SandboxCall, wanted: _ListDir) -> Reply:
    entries = await _entries(call, wanted.path, min(wanted.depth or 1, files.MAX_LISTED_DEPTH))
    return {"entries": [_describe(wanted.path, entry) for entry in entries]}


async def _make(call: SandboxCall, wanted: _PathRequest) -> Reply:
    try:
        (entry,) = await _entries(call, wanted.path, 0)
    except WorkspaceFileNotFoundError:
        await call.perform(files.MakeDirectory.check(path=in_session(wanted.path)))
        return await _stat(call, wanted)
    if entry.kind == "directory":
        raise WorkspaceFileExistsError("The directory exists already.")
    raise Refusal(400, "The path exists, and is not a directory.")


async def _move(call: SandboxCall, wanted: _Move) -> Reply:
    await call.perform(files.MoveFile.check(path=in_session(wanted.source), new_path=in_session(wanted.destination)))
    return await _stat(call, _PathRequest(path=wanted.destination))


async def _remove(call: SandboxCall, wanted: _PathRequest) -> Reply:
    with contextlib.suppress(WorkspaceFileNotFoundError):
        await call.perform(files.DeleteFile.check(path=in_session(wanted.path), recursive=True))
    return {}


async def _entries(call: SandboxCall, path: str, depth: int) -> list[DirectoryEntry]:
    return await call.perform(files.ListDirectory.check(path=in_session(path), depth=depth))


def _describe(folder: str, entry: DirectoryEntry) -> Reply:
    path = absolute(in_session(folder), entry.path)
    kind, bits = _TYPES.get(entry.kind, ("FILE_TYPE_FILE", stat.S_IFREG))
    return {
        "name": posixpath.basename(path),
        "path": path,
        "type": kind,
        "size": entry.size,
        "mode": entry.mode,
        "permissions": stat.filemode(bits | entry.mode),
        "owner": "user",
        "group": "user",
        "modifiedTime": entry.modified.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "metadata": {
            name.removeprefix(ATTRIBUTE_PREFIX): value
            for name, value in entry.attributes.items()
            if name.startswith(ATTRIBUTE_PREFIX)
        },
        **({"isSymlink": True, "symlinkTarget": entry.link_target} if entry.link_target else {}),
    }


@dataclass
class _DirectoryWatcher:
    """Compares one listing with the next, which works wherever the session's files are."""

    wanted: _WatchRequest
    seen: dict[str, DirectoryEntry] = field(default_factory=dict)

    async def new_events(self, call: SandboxCall) -> list[Reply]:
        entries = await _entries(call, self.wanted.path, files.MAX_LISTED_DEPTH if self.wanted.recursive else 1)
        before, self.seen = self.seen, {entry.path: entry for entry in entries}
        return [self._event(name, kind) for name, kind in _changes(before, self.seen)]

    def _event(self, name: str, kind: str) -> Reply:
        entry = self.seen.get(name) if self.wanted.include_entry else None
        described = {"entry": _describe(self.wanted.path, entry)} if entry else {}
        return {"name": name, "type": f"EVENT_TYPE_{kind}", **described}


def _changes(before: dict[str, DirectoryEntry], after: dict[str, DirectoryEntry]) -> Iterator[tuple[str, str]]:
    arrived = {entry.version for name, entry in after.items() if name not in before}
    earlier = {entry.version for entry in before.values()}
    for name in sorted(before.keys() - after.keys()):
        yield name, "RENAME" if before[name].version in arrived else "REMOVE"
    for name, entry in after.items():
        old = before.get(name)
        if not old:
            yield name, "CREATE"
        if entry.kind == "file" and entry.version not in earlier and (old or entry.size):
            yield name, "WRITE"
        if old and old.mode != entry.mode:
            yield name, "CHMOD"


async def _watch(call: SandboxCall, wanted: _WatchRequest) -> Replies:
    watcher = _DirectoryWatcher(wanted)
    await watcher.new_events(call)
    yield {"start": {}}
    while True:
        call.require_serving()
        began = time.monotonic()
        for event in await watcher.new_events(call):
            yield {"filesystem": event}
        yield {"keepalive": {}}
        await asyncio.sleep(max(_WATCH_SECONDS, 10 * (time.monotonic() - began)))  # A large tree is listed less often.


async def _create_watcher(call: SandboxCall, wanted: _WatchRequest) -> Reply:
    watcher, watcher_id = _DirectoryWatcher(wanted), secrets.token_hex(8)
    await watcher.new_events(call)
    if len(_watchers(call)) >= MAX_WATCHERS:
        raise Refusal(400, f"A sandbox can have {MAX_WATCHERS} watchers. Stop one first.")
    _watchers(call)[watcher_id] = watcher
    return {"watcherId": watcher_id}


async def _get_events(call: SandboxCall, wanted: _OnWatcher) -> Reply:
    return {"events": await _find(call, wanted).new_events(call)}


async def _remove_watcher(call: SandboxCall, wanted: _OnWatcher) -> Reply:
    _find(call, wanted)
    del _watchers(call)[wanted.watcher_id]
    return {}


def _find(call: SandboxCall, wanted: _OnWatcher) -> _DirectoryWatcher:
    if watcher := _watchers(call).get(wanted.watcher_id):
        return watcher
    raise Refusal(404, "The sandbox has no such watcher. It was stopped, or the server has restarted.")


def _watchers(call: SandboxCall) -> dict[str, _DirectoryWatcher]:
    watchers: dict[str, _DirectoryWatcher] = call.sandbox.memory.setdefault("watchers", {})
    return watchers
