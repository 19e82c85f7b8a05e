"""Over HTTP, the official Python client by default refuses a streamed result of over 1 MiB, text and all."""

import base64
import io

import PIL.Image

from kernelexec.models import Image

_ROOM = 900_000
"""Characters of base64, which leaves enough for the longest text."""


def fit_one_event(images: list[Image]) -> list[Image]:
    """The images, with the largest made into smaller JPEGs if they do not all fit."""
    fitted, room = list(images), _ROOM
    for done, index in enumerate(sorted(range(len(images)), key=lambda index: len(images[index].data))):
        fitted[index] = _shrink(images[index], room // (len(images) - done))
        room -= len(fitted[index].data)
    return fitted


def _shrink(image: Image, room: int) -> Image:
    if len(image.data) <= room:
        return image
    with PIL.Image.open(io.BytesIO(image.to_bytes()), formats=("PNG", "JPEG")) as source:
        picture = source.convert("RGB")
    while True:
        content = io.BytesIO()
        picture.save(content, "JPEG", quality=85)
        data = base64.b64encode(content.getvalue()).decode()
        if len(data) <= room:
            return Image(mime_type="image/jpeg", data=data, width=picture.width, height=picture.height)
        picture.thumbnail((max(picture.size) * 3 // 4,) * 2)
