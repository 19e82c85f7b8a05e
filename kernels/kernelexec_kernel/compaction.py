"""Lays out the template's memory so that its descendants fork cheaply, as a worker does after every cell.

A fork pays for each mapping, for each resident page, and then for each page that is written to. No step here changes
what any address holds, so one that the system refuses costs only speed.
"""

from __future__ import annotations

import ctypes
import re

from kernelexec_kernel import processes

_BLOCK_SIZES = range(16, 513, 16)  # Those of Python's own allocator.
_MOST_PLUGS = 50_000
_FRESH_RUN_BYTES = 3000
_ANONYMOUS_MAPPING = re.compile(rb"^(\S+) rw-p 0+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE)
_NEARLY_ALL = 0.75
_MADV_COLLAPSE = 25


def compact() -> None:
    _plug_holes()
    _use_huge_pages()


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
    for addresses, kilobytes in _ANONYMOUS_MAPPING.findall(processes.read_proc("self/smaps")):
        start, length = _span(addresses)
        if 1024 * int(kilobytes) > _NEARLY_ALL * length.value:
            processes.libc.madvise(start, length, _MADV_COLLAPSE)


def _span(addresses: bytes) -> tuple[ctypes.c_size_t, ctypes.c_size_t]:
    start, end = (int(address, 16) for address in addresses.split(b"-"))
    return ctypes.c_size_t(start), ctypes.c_size_t(end - start)
