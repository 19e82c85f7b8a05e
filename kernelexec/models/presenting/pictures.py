"""Turning a picture from untrusted code into one that every provider accepts."""

import base64
import io
import math

from PIL import Image, ImageOps, ImageStat
from PIL.ExifTags import Base as Tag

MAX_EDGE = 1568
MAX_BYTES = 3_500_000
MAX_ASPECT = 100
MAX_SOURCE_PIXELS = 64_000_000
MAX_SOURCE_EDGE = 100_000

# Pillow's other decoders are less tried, and one of them starts Ghostscript.
_READABLE = ("PNG", "JPEG", "GIF", "WEBP")
_PORTABLE_MODES = {"PNG": ("1", "L", "LA", "P", "RGB", "RGBA"), "JPEG": ("L", "RGB")}
_NEARLY_WHITE = 215


class UnusableImageError(Exception):
    """An image cannot be sent to a model. The message completes "The image ..."."""


def make_portable(data: str, declared_size: tuple[int, int]) -> tuple[str, bytes, tuple[int, int]]:
    """Returns the MIME type, content and size of a base64 picture, changed only if a provider needs that."""
    _check_size(declared_size)
    try:
        return _convert(base64.b64decode(data))
    except UnusableImageError:
        raise
    except Exception as error:  # Pillow's decoders raise many unrelated types.
        raise UnusableImageError("is damaged, or is not a PNG, JPEG, GIF or WebP") from error


def within_png_size(content: bytes, max_bytes: int) -> Image.Image:
    """Opens a portable picture for a client that sends only PNG, in which a photo is many times larger."""
    picture: Image.Image = Image.open(io.BytesIO(content), formats=_READABLE)
    while (size := len(_encode(picture, "PNG"))) > max_bytes:
        picture = _resize(picture.convert("RGB"), int(max(picture.size) * 0.95 * math.sqrt(max_bytes / size)))
    return picture


def _check_size(size: tuple[int, int]) -> None:
    if math.prod(size) > MAX_SOURCE_PIXELS or max(size) > MAX_SOURCE_EDGE:
        raise UnusableImageError(f"is over {MAX_SOURCE_PIXELS:,} pixels, or {MAX_SOURCE_EDGE:,} on a side")


def _convert(content: bytes) -> tuple[str, bytes, tuple[int, int]]:
    with Image.open(io.BytesIO(content), formats=_READABLE) as header:
        _check_size(header.size)
        # Decoding alone overlooks a PNG's wrong checksums.
        header.verify()
    with Image.open(io.BytesIO(content), formats=_READABLE) as source:
        source.load()
        kind = source.format or ""
        if len(content) <= MAX_BYTES and _is_portable(source):
            return f"image/{kind.lower()}", content, source.size
        ImageOps.exif_transpose(source, in_place=True)
        picture = _resize(_to_rgb(source))
    if kind not in ("JPEG", "MPO") and len(content := _encode(picture, "PNG")) <= MAX_BYTES:
        return "image/png", content, picture.size
    # At this quality even noise of the largest size is well under MAX_BYTES.
    return "image/jpeg", _encode(picture, "JPEG", quality=85), picture.size


def _is_portable(picture: Image.Image) -> bool:
    return (
        picture.mode in _PORTABLE_MODES.get(picture.format or "", ())
        and max(picture.size) <= min(MAX_EDGE, MAX_ASPECT * min(picture.size))
        and not getattr(picture, "is_animated", False)
        and picture.getexif().get(Tag.Orientation, 1) == 1
        and not _is_see_through(picture)
    )


def _is_see_through(picture: Image.Image) -> bool:
    return picture.has_transparency_data and any(picture.convert("RGBA").getchannel("A").histogram()[:255])


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # A plain conversion clips 16-bit greys to white.
        return picture.convert("I").point(lambda value: value / 257).convert("RGB")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    # Providers do not say what they put behind a picture, and black labels vanish on black.
    picture = picture.convert("RGBA")
    alpha = picture.getchannel("A")
    drawn = ImageStat.Stat(picture.convert("L"), alpha)
    is_light = drawn.count[0] > 0 and drawn.extrema[0][0] > _NEARLY_WHITE
    backdrop = Image.new("RGB", picture.size, "black" if is_light else "white")
    backdrop.paste(picture, mask=alpha)
    return backdrop


def _resize(picture: Image.Image, max_edge: int = MAX_EDGE) -> Image.Image:
    scale = min(1, max_edge / max(picture.size))
    width, height = (max(1, round(edge * scale)) for edge in picture.size)
    shortest = math.ceil(max(width, height) / MAX_ASPECT)
    # A new canvas pads a sliver, and leaves the source's metadata behind.
    canvas = Image.new("RGB", (max(width, shortest), max(height, shortest)), "white")
    canvas.paste(picture.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3))
    return canvas


def _encode(picture: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
