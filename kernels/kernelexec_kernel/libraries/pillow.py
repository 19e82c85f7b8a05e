"""Pillow: photos shown upright, and one picture recognised as a file, a display and an image."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import weakref
from typing import Any

from kernelexec_kernel.workers.python import charts, findings, watching
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Library
from kernelexec_kernel.workers.python.saving.reducers import objects

_ORIENTATION = 0x0112
# Pillow keeps the orientation on a picture that the code has turned, and to follow it then would turn it twice.
_IS_TURNED = "_kernelexec_is_turned"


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


class _Files:
    """Finds the files of Pillow images that a cell also displayed."""

    def __init__(self) -> None:
        # Images cannot be hashed, so each gets a record that outlives it.
        self._records: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        self._displayed: list[dict[str, Any]] = []

    def _finish_cell(self) -> None:
        for record in self._displayed:
            charts.note_file(record["path"])
        self._records, self._displayed = {}, []

    def note_saved(self, _: object, image: Any, fp: Any, *args: Any, **options: Any) -> None:
        """Records the file to which `Image.save` has written."""
        if path := charts.file_path(fp):
            self._record(image)["path"] = path

    def note_displayed(self, _: object, image: Any) -> None:
        """Records that an image has been turned into a display."""
        self._displayed.append(self._record(image))

    def _record(self, image: Any) -> dict[str, Any]:
        charts.schedule(self._finish_cell)
        known = self._records.get(id(image))
        if not known or known[0]() is not image:
            known = self._records[id(image)] = (
                weakref.ref(image),
                {"path": charts.file_path(getattr(image, "filename", None))},
            )
        return known[1]


def _watch_files(module: Any) -> None:
    files = _Files()
    patching.observe(module.Image, "save", files.note_saved)
    patching.observe(module.Image, "_repr_png_", files.note_displayed)


def _check_saves(module: Any) -> None:
    watching.watch(module.Image, "save", _check_saved)


def _check_saved(call: watching.Call, image: Any, fp: Any, *args: Any, **options: Any) -> None:
    if (path := charts.file_path(fp)) and not options.get("append_images") and image.getcolors(1):
        *color, opacity = image.crop((0, 0, 1, 1)).convert("RGBA").getpixel((0, 0))
        # Any other colour was chosen.
        if look := "transparent" if not opacity else {(0, 0, 0): "black", (255, 255, 255): "white"}.get(tuple(color)):
            findings.add("blank_picture", f"{findings.example(os.path.basename(path))} was saved all {look}.", 1)


def _show_in_cell(module: Any) -> None:
    """Pillow would prefer any viewer that the machine has, such as `xdg-open`."""
    module.register(module.IPythonViewer, order=0)


def _display_photos_upright(module: Any) -> None:
    original = module.Image._repr_image

    @functools.wraps(original)
    def represent(image: Any, *args: Any, **options: Any) -> Any:
        return original(_upright(image), *args, **options)

    patching.observe(module.Image, "_new", _note_derived)
    patching.observe(module.Image, "transpose", _note_turned)
    patching.observe(module.Image, "transform", _note_derived)
    patching.observe(module.Image, "rotate", _note_rotated)
    module.Image._repr_image = represent


def _upright(image: Any) -> Any:
    """Turns a photo as its EXIF orientation says, which Pillow drops from a display."""
    with contextlib.suppress(Exception):  # Damaged EXIF data should not cost the picture.
        if not hasattr(image, _IS_TURNED) and image.getexif().get(_ORIENTATION, 1) != 1:
            from PIL import ImageOps

            return ImageOps.exif_transpose(image)
    return image


def _note_turned(result: Any, *_: Any, **__: Any) -> None:
    setattr(result, _IS_TURNED, True)


def _note_rotated(result: Any, image: Any, angle: float, *_: Any, **__: Any) -> None:
    if 45 < angle % 360 < 315:  # Less only straightens it.
        _note_turned(result)


def _note_derived(result: Any, image: Any, *_: Any, **__: Any) -> None:
    if hasattr(image, _IS_TURNED):
        _note_turned(result)


LIBRARY = Library(
    patches={"PIL.Image": [_watch_files, _check_saves, _display_photos_upright], "PIL.ImageShow": [_show_in_cell]},
    inherited_reducers={"PIL.Image": objects.self_contained},
)
