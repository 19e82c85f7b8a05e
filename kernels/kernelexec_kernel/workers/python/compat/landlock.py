"""Lets libraries work under Landlock, where /dev/shm and /proc/self cannot be opened.

Semaphores and shared memory become files in a folder of the session's own, so that each of its processes can open them
by name. The patches apply to the worker, and through `child_site/sitecustomize.py` to every Python that a cell starts.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from typing import Any

from kernelexec_kernel.workers.python.compat import patching


@functools.cache  # A worker may come from a template that has the patches already.
def install() -> None:
    patching.after_import("_multiprocessing", _patch_semaphores)
    patching.after_import("_posixshmem", _patch_shared_memory)
    patching.after_import("multiprocessing.heap", _move_heap)
    patching.after_import("threadpoolctl", _ask_the_linker)
    patching.after_import("joblib.externals.loky.process_executor", _avoid_psutil)


def _move_heap(heap: Any) -> None:
    heap.Arena._dir_candidates = [os.environ["KERNELEXEC_SHARED_MEMORY"]]


def _ask_the_linker(threadpoolctl: Any) -> None:
    """Has threadpoolctl list the loaded libraries without /proc/self/maps. scikit-learn depends on it."""
    controller = threadpoolctl.ThreadpoolController
    controller._find_libraries_with_linux = controller._find_libraries_with_dl_iterate_phdr


def _avoid_psutil(loky: Any) -> None:
    """Keeps joblib's workers from reading their own memory use from /proc."""
    loky._USE_PSUTIL = False


def _path(name: str) -> str:
    return os.path.join(os.environ["KERNELEXEC_SHARED_MEMORY"], name.replace("/", "_"))


class _Semaphore:
    """Stands in for `_multiprocessing.SemLock`, which is given the address of a semaphore in a mapped file."""

    SEM_VALUE_MAX: int
    native_class: Any

    def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
        self._map(name, os.O_CREAT | os.O_EXCL, kind, maxvalue)
        if unlink:
            _unlink(name)
        self.name = None if unlink else name
        if ctypes.CDLL(None).sem_init(ctypes.c_void_p(self._native.handle), 1, value):
            raise ValueError(f"a semaphore cannot start at {value}")

    @classmethod
    def _rebuild(cls, handle: int, kind: int, maxvalue: int, name: str) -> _Semaphore:
        opened = cls.__new__(cls)
        opened._map(name, 0, kind, maxvalue)
        opened.name = name
        return opened

    def _map(self, name: str, flags: int, kind: int, maxvalue: int) -> None:
        file = os.open(_path(name), os.O_RDWR | flags, 0o600)
        try:
            os.ftruncate(file, mmap.PAGESIZE)
            # Not the mmap module, which would keep a descriptor open for each lock.
            map_file = ctypes.CDLL(None, use_errno=True).mmap
            map_file.restype = ctypes.c_ssize_t
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = map_file(None, ctypes.c_size_t(mmap.PAGESIZE), access, mmap.MAP_SHARED, file, ctypes.c_long(0))
        finally:
            os.close(file)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._native = self.native_class._rebuild(address, kind, maxvalue, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_native"), name)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # It was never mapped, or the interpreter is exiting.
            ctypes.CDLL(None).munmap(ctypes.c_void_p(self._native.handle), ctypes.c_size_t(mmap.PAGESIZE))


def _unlink(name: str) -> None:
    os.unlink(_path(name))


def _open_shared_memory(name: str, flags: int, mode: int = 0o777) -> int:
    return os.open(_path(name), flags, mode)


def _patch_semaphores(module: Any) -> None:
    _Semaphore.native_class, _Semaphore.SEM_VALUE_MAX = module.SemLock, module.SemLock.SEM_VALUE_MAX
    module.SemLock, module.sem_unlink = _Semaphore, _unlink


def _patch_shared_memory(module: Any) -> None:
    module.shm_open, module.shm_unlink = _open_shared_memory, _unlink
