"""Moves a copy of a process into a nested sandbox, and cuts a branch's ties to its parent's files and memory."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from typing import NamedTuple

from kernelexec_kernel import processes, syscalls
from kernelexec_kernel.wire import Channel
from kernelexec_kernel.workers.python import forking

_MAP_FIXED = 0x10
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FRONT = 1


class Mapping(NamedTuple):
    """A part of this process's memory that is shared, or that shows a file."""

    start: int
    length: int
    access: str
    offset: int
    path: str


def enter(front: Channel) -> None:
    """Returns in a new process, which is a child of `front` in its sandbox. This process ends."""
    request, entrance = front.receive(), front.descriptors.popleft()
    syscalls.call("setns", entrance, request["namespaces"])
    os.close(entrance)
    syscalls.drop_capabilities()
    # Only a child is in the new PID namespace, and only its orphan goes to the first process there.
    if forking.clone_as_sibling() != 0 or forking.fork() != 0:
        os._exit(0)
    os.setsid()
    while os.getppid() != _FRONT:
        time.sleep(0.0005)


def become_branch(front: Channel) -> list[Mapping]:
    """Enters a branch's sandbox as its worker. Returns the mappings that still lead to the parent, for `remap`."""
    lines = os.fsdecode(processes.read_proc("self/maps")).splitlines()
    enter(front)
    processes.set_name("kx-worker")
    front.send({"type": "thawed", "pid": os.getpid()})
    folders = tuple(f" {folder}/" for folder in front.receive()["folders"])
    return [_parse(line) for line in lines if any(map(line.__contains__, folders)) or _is_shared_memory(line)]


def remap(mappings: list[Mapping]) -> None:
    """Maps the branch's own files in place of the parent's, and copies shared memory. Raises `OSError` if it cannot."""
    for each in mappings:
        if each.access.endswith("p"):
            if ".so" not in os.path.basename(each.path):
                raise OSError(f"{each.path} is mapped privately, and would show what the parent writes to it")
        elif os.path.isfile(each.path):
            _map_file(each)
        else:
            _copy_memory(each)


def _is_shared_memory(line: str) -> bool:
    return line.endswith(" (deleted)") and line.split(maxsplit=2)[1].endswith("s")


def _parse(line: str) -> Mapping:
    addresses, access, offset, _, _, path = line.split(maxsplit=5)
    start, end = (int(address, 16) for address in addresses.split("-"))
    return Mapping(start, end - start, access, int(offset, 16), path)


def _protection(mapping: Mapping) -> int:
    return mmap.PROT_READ * ("r" in mapping.access) | mmap.PROT_WRITE * ("w" in mapping.access)


def _map_file(mapping: Mapping) -> None:
    with open(mapping.path, "r+b" if "w" in mapping.access else "rb", buffering=0) as file:
        flags = mmap.MAP_SHARED | _MAP_FIXED
        _call("mmap", mapping.start, mapping.length, _protection(mapping), flags, file.fileno(), mapping.offset)


def _copy_memory(mapping: Mapping) -> None:
    start, length = mapping.start, mapping.length
    copy = _call("mmap", 0, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(copy, start, length)
    _call("mremap", copy, length, length, _MOVE_TO_ADDRESS, start)
    _call("mprotect", start, length, _protection(mapping))


def _call(name: str, *arguments: int) -> int:
    kind = ctypes.c_int if name == "mprotect" else ctypes.c_long
    result: int = ctypes.CFUNCTYPE(kind, use_errno=True)((name, processes.libc))(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
