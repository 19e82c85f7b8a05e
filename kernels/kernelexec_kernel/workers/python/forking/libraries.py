"""The shared libraries in this process."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

from kernelexec_kernel.processes import libc

_RTLD_DI_LINKMAP = 2


class _Link(ctypes.Structure):
    _fields_ = (
        ("base", ctypes.c_void_p),
        ("path", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def loaded_libraries(name: str) -> list[Any]:
    """Those with `name` in their file's name."""
    return _search(name, len(sys.modules))


@functools.lru_cache(maxsize=4)
def _search(name: str, module_count: int) -> list[Any]:
    """Libraries arrive with modules, so the search is repeated only when there are new ones."""
    # Not `dl_iterate_phdr`: its callback would wait for the GIL under a lock that another thread's import needs.
    first = ctypes.c_void_p()
    libc.dlinfo(ctypes.c_void_p(libc._handle), _RTLD_DI_LINKMAP, ctypes.byref(first))
    paths, address = [], first.value
    while address:
        link = _Link.from_address(address)
        paths.append(os.fsdecode(link.path or b""))
        address = link.next
    return [ctypes.CDLL(path) for path in paths if name in os.path.basename(path)]
