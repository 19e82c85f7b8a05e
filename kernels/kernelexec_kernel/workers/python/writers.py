"""Finds the objects whose file is whole only once they are closed, such as an archive that is being written."""

from __future__ import annotations

import contextlib
import gc
import io
import os
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import type_key


def _writes_through_another(file: Any) -> bool:
    """Tells a compressor, and text or a buffer on top of one, from a plain file and from the kernel's streams."""
    while type(file) in (io.TextIOWrapper, io.BufferedWriter):
        file = file.buffer if type(file) is io.TextIOWrapper else file.raw
    return type_key(type(file)) in _COMPRESSORS and not file.closed and file.writable()


def _is_at_the_end(file: Any) -> bool:
    """Tells whether nothing else has written the file anew since. To finish it would then ruin it."""
    try:
        number = file.fileno()
    except (AttributeError, io.UnsupportedOperation):  # It writes to a stream, or to memory.
        return True
    return os.lseek(number, 0, os.SEEK_CUR) >= os.fstat(number).st_size


_COMPRESSORS = ("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile", "compression.ZstdFile", "zipfile._ZipWriteFile")
# Each kind has a test of whether it is unfinished. One that may write through another comes before it.
_KINDS: dict[str, Callable[[Any], object]] = {
    "shelve.Shelf": lambda shelf: True,
    "wave.Wave_write": lambda sound: sound._file,
    "_io.TextIOWrapper": _writes_through_another,
    "_io.BufferedWriter": _writes_through_another,
    "tarfile.TarFile": lambda tar: not tar.closed and tar.mode != "r" and _is_at_the_end(tar.fileobj),
    **dict.fromkeys(_COMPRESSORS, _writes_through_another),
    "zipfile.ZipFile": lambda archive: archive.fp and archive.mode != "r",
}


def find(*, is_saved: bool) -> list[Any]:
    """Returns the unfinished writers, in the order in which to close them. It looks at every object in the process."""
    kinds = library.known.writers | _KINDS
    # A late writer that has been saved has not begun its file, and would not know that it had.
    spared = library.known.late_writers if is_saved else ()
    order = {key: at for at, key in enumerate(kinds) if key.partition(".")[0] not in spared}
    keys: dict[int, str | None] = {}
    found: list[tuple[int, int, Any]] = []
    for each in gc.get_objects():
        kind = type(each)
        if id(kind) not in keys:
            keys[id(kind)] = next((key for key in map(type_key, kind.__mro__) if key in order), None)
        if key := keys[id(kind)]:
            with contextlib.suppress(Exception):  # It is closed, or was never fully made.
                if kinds[key](each):
                    found.append((order[key], -len(found), each))  # Of one kind, the newer first.
    return [each for _, _, each in sorted(found)]
