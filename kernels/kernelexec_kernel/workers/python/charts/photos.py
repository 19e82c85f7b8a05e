"""Turns a photo as its EXIF orientation says, which Pillow drops from a display."""

from __future__ import annotations

import contextlib
from typing import Any

_ORIENTATION = 0x0112
# Pillow keeps the orientation on a picture that the code has turned, and to follow it then would turn it twice.
_IS_TURNED = "_kernelexec_is_turned"


def upright(image: Any) -> Any:
    with contextlib.suppress(Exception):  # Damaged EXIF data should not cost the picture.
        if not hasattr(image, _IS_TURNED) and image.getexif().get(_ORIENTATION, 1) != 1:
            from PIL import ImageOps

            return ImageOps.exif_transpose(image)
    return image


def note_turned(result: Any, *_: Any, **__: Any) -> None:
    setattr(result, _IS_TURNED, True)


def note_rotated(result: Any, image: Any, angle: float, *_: Any, **__: Any) -> None:
    if 45 < angle % 360 < 315:  # Less only straightens it.
        note_turned(result)


def note_derived(result: Any, image: Any, *_: Any, **__: Any) -> None:
    if hasattr(image, _IS_TURNED):
        note_turned(result)
