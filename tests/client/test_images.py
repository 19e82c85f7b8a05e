import base64
import random

import pytest

from kernelexec.kernel import images
from support import picture

FORMATS = [
    ("PNG", {}),
    ("GIF", {}),
    ("JPEG", {}),
    ("JPEG", {"progressive": True, "comment": b"\xff\xc0" * 50}),
    ("WEBP", {}),
    ("WEBP", {"lossless": True}),
    ("WEBP", {"xmp": b"extended"}),
]


@pytest.mark.parametrize(("kind", "options"), FORMATS)
def test_type_and_size_come_from_the_content(kind, options):
    content = picture(kind, (301, 17), **options)
    image = images.from_base64(base64.encodebytes(content).decode())
    assert (image.mime_type, image.width, image.height) == (f"image/{kind.lower()}", 301, 17)
    assert image.to_bytes() == content and "\n" not in image.data


@pytest.mark.parametrize("text", [None, 5, "", "é", "abc", "aGVsbG8="])
def test_anything_else_is_no_image(text):
    assert images.from_base64(text) is None


@pytest.mark.parametrize(("kind", "options"), FORMATS)
def test_damage_gives_a_sized_image_or_none(kind, options):
    chance = random.Random(0)
    for length in range(1, 300):
        content = bytearray(picture(kind, **options)[:length])
        content[chance.randrange(len(content))] = chance.randrange(256)
        image = images.from_base64(base64.b64encode(content).decode())
        assert image is None or min(image.width, image.height) > 0
