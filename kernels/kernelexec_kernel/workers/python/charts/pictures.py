"""Recognises one picture in its several forms: a file, a display and a Pillow image."""

from __future__ import annotations

import functools
import hashlib
import io
import os
import weakref
from typing import Any

from kernelexec_kernel.workers.python.charts import cell_end


def file_path(target: Any) -> str | None:
    """Returns the path that a name or an open file leads to, or None for a buffer."""
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    return os.path.realpath(os.fsdecode(name)) if name and isinstance(name, (str, os.PathLike)) else None


class Picture:
    """An encoded image, which is decoded only if it is ever compared."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def looks_like(self, other: Picture) -> bool:
        try:
            return self._content == other._content or (self._size == other._size and self._digest == other._digest)
        except Exception:  # Pillow has many ways to refuse a damaged file.
            return False

    @functools.cached_property
    def _size(self) -> object:
        return self._open().size

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self._open().convert("RGBA").tobytes()).digest()

    def _open(self) -> Any:
        import PIL.Image

        return PIL.Image.open(io.BytesIO(self._content))


class PillowFiles:
    """Finds the files of Pillow images that a cell also displayed."""

    def __init__(self) -> None:
        # Images cannot be hashed, so each gets a record that outlives it.
        self._records: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        self._displayed: list[dict[str, Any]] = []

    def _finish_cell(self) -> list[str]:
        paths = [record["path"] for record in self._displayed if record["path"]]
        self._records, self._displayed = {}, []
        return paths

    def note_saved(self, _: object, image: Any, fp: Any, *args: Any, **options: Any) -> None:
        """Records the file to which `Image.save` has written."""
        if path := file_path(fp):
            self._record(image)["path"] = path

    def note_displayed(self, _: object, image: Any) -> None:
        """Records that an image has been turned into a display."""
        self._displayed.append(self._record(image))

    def _record(self, image: Any) -> dict[str, Any]:
        cell_end.schedule(self._finish_cell)
        known = self._records.get(id(image))
        if not known or known[0]() is not image:
            known = self._records[id(image)] = weakref.ref(image), {"path": file_path(getattr(image, "filename", None))}
        return known[1]
