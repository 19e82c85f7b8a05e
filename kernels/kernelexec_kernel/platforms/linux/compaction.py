"""Lays out the template's memory so that its descendants fork cheaply, as a worker does after every cell.

A fork pays for each mapping, for each resident page, and then for each page that is written to. No step here changes
what any address holds, so one that the system refuses costs only speed.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import re

from kernelexec_kernel.platforms.linux import proc, syscalls

_BLOCK_SIZES = range(16, 513, 16)  # Those of Python's own allocator.
_MOST_PLUGS = 50_000
_FRESH_RUN_BYTES = 3000
_ANONYMOUS_MAPPING = re.compile(rb"^(\S+) rw-p 0+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE)
_CHANGED_LIBRARY_DATA = re.compile(
    rb"^(\S+) (r[w-])-p .*-packages/.*\.so\b.*\n(?:[A-Z].*\n)*?Anonymous: +[1-9]", re.MULTILINE
)
_NEARLY_ALL = 0.75
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def compact() -> None:
    _plug_holes()
    _use_huge_pages()
    with contextlib.suppress(OSError, AttributeError):
        _map_library_data_from_a_file()


def _plug_holes() -> None:
    """Takes up the free blocks between long-lived objects, or each new object would cost the copy of another page."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("PyObject_Malloc", ctypes.pythonapi))
    for size in _BLOCK_SIZES:
        previous = run = 0
        for _ in range(_MOST_PLUGS):
            address = allocate(size)
            run = run + size if address == previous + size else 0
            previous = address
            if run >= _FRESH_RUN_BYTES:
                break


def _use_huge_pages() -> None:
    """Asks for huge pages, which a fork counts in batches, while a write still copies a small one.

    It needs Linux 6.1.
    """
    for addresses, kilobytes in _ANONYMOUS_MAPPING.findall(proc.read("self/smaps")):
        start, length = _span(addresses)
        if 1024 * int(kilobytes) > _NEARLY_ALL * length.value:
            syscalls.libc.madvise(start, length, _MADV_COLLAPSE)


def _map_library_data_from_a_file() -> None:
    """Maps the data of installed native libraries from a sealed file, in place of the pages that loading has changed.

    A fork skips a mapping that nobody has written to, and several hundred of these are never written to again.
    """
    is_alone = proc.thread_count() == 1  # Another thread could write between the copy and the mapping.
    found = _CHANGED_LIBRARY_DATA.findall(proc.read("self/smaps"))
    spans = [(*_span(addresses), access == b"rw") for addresses, access in found if is_alone or access != b"rw"]
    with open(os.memfd_create("library data", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC), "wb") as file:
        file.writelines(ctypes.string_at(start.value, length.value) for start, length, _ in spans)
        file.flush()
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        offset, flags = 0, mmap.MAP_PRIVATE | _MAP_FIXED
        for start, length, is_writable in spans:
            access = mmap.PROT_READ | mmap.PROT_WRITE if is_writable else mmap.PROT_READ
            syscalls.libc.mmap(start, length, access, flags, file.fileno(), ctypes.c_size_t(offset))
            offset += length.value


def _span(addresses: bytes) -> tuple[ctypes.c_size_t, ctypes.c_size_t]:
    start, end = (int(address, 16) for address in addresses.split(b"-"))
    return ctypes.c_size_t(start), ctypes.c_size_t(end - start)
