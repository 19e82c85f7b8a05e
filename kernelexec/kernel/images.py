"""Finds a display's image, by its header alone, and what the kernel said about it. The host decodes no pixels here.

Pillow is not used, since this runs on the engine's loop for whatever a cell displays. `Image.open` reads and inflates
all that comes before the pixels, which took 2.5 s for a PNG of 1 MB, and it refuses to measure a very large picture.
"""

import base64
import binascii
import struct
from typing import Any

from pydantic import ValidationError

from kernelexec.models import Chart, Image

RASTER_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000
_MOST_NOTICES = 5
_LONGEST_NOTICE = 1000


def from_display(data: dict[str, Any], metadata: dict[str, Any]) -> Image | None:
    """Returns the display's image, with its chart data if that is valid."""
    image = next(filter(None, (from_base64(data.get(kind)) for kind in RASTER_TYPES)), None)
    if not (image and (chart := _extra(metadata, "chart"))):
        return image
    try:
        return image.model_copy(update={"chart": Chart.model_validate(chart)})
    except ValidationError:
        return image


def notices(metadata: dict[str, Any]) -> list[str]:
    """Returns what the kernel has to say about how a display was drawn."""
    found = _extra(metadata, "notices")
    listed = found[:_MOST_NOTICES] if isinstance(found, list) else []
    return [each[:_LONGEST_NOTICE] for each in listed if isinstance(each, str)]


def without_extras(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key != "kernelexec"}


def _extra(metadata: dict[str, Any], name: str) -> object:
    extras = metadata.get("kernelexec")
    return extras.get(name) if isinstance(extras, dict) else None


def from_base64(text: object) -> Image | None:
    """Returns the image in `text`, typed by its content, or None if there is none."""
    try:
        content = base64.b64decode(text) if isinstance(text, str) else b""
        mime_type, (width, height) = _measure(content)
    except (ValueError, binascii.Error, struct.error, IndexError):
        return None
    if not (width and height):
        return None
    return Image(mime_type=mime_type, data=base64.b64encode(content).decode(), width=width, height=height)


def _measure(content: bytes) -> tuple[str, tuple[int, ...]]:
    if content.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png", struct.unpack_from(">II", content, 16)
    if content.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif", struct.unpack_from("<HH", content, 6)
    if content.startswith(b"\xff\xd8"):
        return "image/jpeg", _measure_jpeg(content)
    if content.startswith(b"RIFF") and content[8:12] == b"WEBP":
        return "image/webp", _measure_webp(content)
    raise ValueError("not a raster image")


def _measure_jpeg(content: bytes) -> tuple[int, ...]:
    offset = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        marker = content[offset + 1]
        if marker in _JPEG_FRAME_MARKERS:
            return struct.unpack_from(">HH", content, offset + 5)[::-1]
        offset += 1 if marker == 0xFF else 2 + struct.unpack_from(">H", content, offset + 2)[0]
    raise ValueError("no frame header")


def _measure_webp(content: bytes) -> tuple[int, ...]:
    if content[12:16] == b"VP8X":
        return tuple(1 + int.from_bytes(content[start : start + 3], "little") for start in (24, 27))
    if content[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", content, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", content, 26))
