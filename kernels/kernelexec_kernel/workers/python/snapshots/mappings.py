"""A snapshot's mappings of files and of shared memory, which a fork does not copy."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from typing import Any, NamedTuple

from kernelexec_kernel.platforms.linux import proc, syscalls
from kernelexec_kernel.workers.python.snapshots.descriptors import Descriptor

_MAP_FIXED = 0x10
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_DELETED = " (deleted)"
_ANONYMOUS = "/dev/zero" + _DELETED


class Mapping(NamedTuple):
    """A part of this process's memory that is shared, or that shows a file."""

    start: int
    length: int
    access: str
    offset: int
    inode: int
    path: str

    @classmethod
    def parse(cls, line: str) -> Mapping:
        addresses, access, offset, _, inode, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        return cls(start, end - start, access, int(offset, 16), int(inode), "".join(path))

    @property
    def protection(self) -> int:
        return sum(bit for letter, bit in (("r", mmap.PROT_READ), ("w", mmap.PROT_WRITE)) if letter in self.access)


def read_map() -> str:
    return os.fsdecode(proc.read("self/maps"))


def shared(memory_map: str) -> list[Mapping]:
    return [Mapping.parse(line) for line in memory_map.split("\n") if line.partition(" ")[2][3:4] == "s"]


def changed_private(memory_map: str, reopened: list[Descriptor]) -> list[str]:
    """Describes the copy-on-write mappings of files that have been written since, which can drop the copied pages."""
    changed = {}
    for each in reopened:
        with contextlib.suppress(OSError):
            if each.is_file and not each.is_held and os.fstat(each.number).st_ctime_ns != each.status.st_ctime_ns:
                changed[each.status.st_ino] = os.path.basename(each.path)
    private = (Mapping.parse(line) for line in memory_map.split("\n") if changed and " rw-p " in line)
    return sorted(
        {f"any edits to the private mapping of {changed[each.inode]}" for each in private if each.inode in changed}
    )


def of_parent(memory_map: str, folders: list[str]) -> list[Mapping]:
    """Returns the mappings that lead to a parent's `folders`, or to memory that is shared with it."""
    inside = tuple(f" {folder}/" for folder in folders)
    files = [Mapping.parse(line) for line in memory_map.split("\n") if any(map(line.__contains__, inside))]
    return list({*files, *(each for each in shared(memory_map) if each.path.endswith(_DELETED))})


def leave_parent(mappings: list[Mapping]) -> None:
    """Maps a branch's own files in place of the parent's, and copies shared memory. Raises `OSError` if it cannot."""
    for each in mappings:
        if each.access.endswith("p"):
            if ".so" not in os.path.basename(each.path):
                raise OSError(f"{each.path} is mapped privately, and would show what the parent writes to it")
        elif os.path.isfile(each.path):
            with open(each.path, "r+b" if "w" in each.access else "rb", buffering=0) as file:
                _map_file(each, file.fileno())
        else:
            _copy_memory(each)


def follow_files(mappings: list[Mapping], reopened: list[Descriptor]) -> list[str]:
    """Maps each file that has been made anew in place of the old one. Returns what could not be."""
    lost = []
    for mapping in mappings:
        holders = [each for each in reopened if each.is_file and each.status.st_ino == mapping.inode]
        path = mapping.path.removesuffix(_DELETED)
        try:
            if holders:
                holder = max(holders, key=lambda each: each.flags & os.O_ACCMODE == os.O_RDWR)
                if not os.path.samestat(holder.status, os.fstat(holder.number)):
                    _map_file(mapping, holder.number)
            elif path != mapping.path and os.path.isfile(path):
                raise OSError("with no descriptor, there is no telling whether that is the same file")
        except OSError:
            lost.append(f"the mapping of {os.path.basename(path)}")
    return list(dict.fromkeys(lost))


def describe_anonymous(mappings: list[Mapping], variables: dict[str, Any]) -> list[str]:
    """Returns a notice of the shared memory that has no file, and so no earlier version."""
    blocks = [each for each in mappings if each.path == _ANONYMOUS and "w" in each.access]
    if not blocks:
        return []
    addresses = {f"`{name}`": _address(value) for name, value in variables.items()}
    names = [name for name, at in addresses.items() if any(0 <= at - each.start < each.length for each in blocks)]
    held = f" ({', '.join(names)[:1000]})" if names else ""
    return [f"Shared memory that has no file{held} did not go back, and holds whatever was last written to it."]


def _address(value: Any) -> int:
    if type(value).__module__ in ("mmap", "numpy", "builtins"):
        with contextlib.suppress(Exception):
            interface = getattr(value, "__array_interface__", None) if type(value).__module__ == "numpy" else None
            return int(interface["data"][0]) if interface else ctypes.addressof(ctypes.c_char.from_buffer(value))
    return 0


def _map_file(mapping: Mapping, descriptor: int) -> None:
    flags = mmap.MAP_SHARED | _MAP_FIXED
    _call("mmap", mapping.start, mapping.length, mapping.protection, flags, descriptor, mapping.offset)


def _copy_memory(mapping: Mapping) -> None:
    start, length = mapping.start, mapping.length
    copy = _call("mmap", 0, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(copy, start, length)
    _call("mremap", copy, length, length, _MOVE_TO_ADDRESS, start)
    _call("mprotect", start, length, mapping.protection)


def _call(name: str, *arguments: int) -> int:
    kind = ctypes.c_int if name == "mprotect" else ctypes.c_long
    result: int = ctypes.CFUNCTYPE(kind, use_errno=True)((name, syscalls.libc))(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
