"""Image headers: no exception, the content unchanged, and the size that Pillow finds in a picture that it can read."""

import base64
import io

import PIL.Image

from fuzz import samples
from fuzz.targets import Target
from kernelexec.kernel import images

_MAX_DECODED_PIXELS = 2**20


def check(data: bytes) -> bool:
    images.from_base64(data.decode("latin-1"))
    image = images.from_base64(base64.b64encode(data).decode())
    if image is None:
        return False
    assert image.to_bytes() == data
    assert image.mime_type in images.RASTER_TYPES and min(image.width, image.height) > 0
    # Pillow widens a GIF to fit its first frame, and goes by the last of a JPEG's headers.
    if image.mime_type in ("image/png", "image/webp"):
        assert _size_by_pillow(data) in (None, (image.width, image.height))
    return True


def _size_by_pillow(data: bytes) -> tuple[int, int] | None:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=("PNG", "WEBP")) as picture:
            if picture.width * picture.height > _MAX_DECODED_PIXELS:
                return None
            picture.load()
            return picture.size
    except Exception:  # Pillow's decoders raise many unrelated types.
        return None


def seeds() -> list[bytes]:
    return [
        *map(samples.picture, ("PNG", "GIF", "JPEG", "WEBP")),
        samples.picture("JPEG", progressive=True),
        samples.picture("WEBP", lossless=True),
        samples.picture("WEBP", "RGBA"),
    ]


TARGET = Target(check, seeds)
