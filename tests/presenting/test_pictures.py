"""Any picture becomes one that providers accept, or a note."""

import base64
import io
import random

import pytest
from PIL import Image as Pillow

from kernelexec import ExecutionResult, Image
from kernelexec.models.presenting import pictures, providers


def saved(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def send(*files, **options):
    images = [Image(mime_type="image/png", data=base64.b64encode(file).decode(), width=1, height=1) for file in files]
    return providers.for_model(ExecutionResult(images=images), **options)


def received(file):
    _, [image] = send(file)
    picture = Pillow.open(io.BytesIO(image.to_bytes()))
    assert (picture.get_format_mimetype(), picture.size) == (image.mime_type, (image.width, image.height))
    assert len(image.to_bytes()) <= 3_500_000
    return picture


RED = Pillow.new("RGB", (20, 10), "red")
SMALL = saved(RED)


@pytest.mark.parametrize("file", [SMALL, saved(RED, "JPEG"), saved(RED.convert("RGBA"))], ids=["png", "jpeg", "opaque"])
def test_what_fits_is_untouched(file):
    assert send(file)[1][0].to_bytes() == file


@pytest.mark.parametrize(("size", "fitted"), [((3136, 200), (1568, 100)), ((1, 50_000), (16, 1568))])
def test_size(size, fitted):
    assert received(saved(Pillow.new("L", size))).size == fitted


def test_noise_becomes_a_jpeg():
    noise = Pillow.frombytes("RGB", (1568, 1568), random.Random(0).randbytes(3 * 1568**2))
    assert received(saved(noise, compress_level=0)).format == "JPEG"


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    picture = received(saved(RED, kind, save_all=True, append_images=[Pillow.new("RGB", RED.size)], lossless=True))
    assert (picture.format, picture.n_frames, picture.getpixel((0, 0))) == ("PNG", 1, (255, 0, 0))


def test_unusual_modes_keep_their_colours():
    assert received(saved(Pillow.new("I;16", (8, 8), 257 * 100))).getpixel((0, 0)) == pytest.approx([100] * 3, abs=1)
    assert received(saved(RED.convert("CMYK"), "JPEG")).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)


def test_a_photo_is_turned_upright():
    exif = Pillow.Exif()
    exif[0x0112] = 6
    assert received(saved(RED, "JPEG", exif=exif)).size == (10, 20)


@pytest.mark.parametrize(("ink", "backdrop"), [(0, 255), (255, 0)])
def test_ink_on_a_clear_ground_stays_visible(ink, backdrop):
    clear = Pillow.new("LA", (8, 8), (ink, 0))
    clear.putpixel((0, 0), (ink, 255))
    picture = received(saved(clear))
    assert (picture.getpixel((0, 0)), picture.getpixel((1, 1))) == ((ink,) * 3, (backdrop,) * 3)


@pytest.mark.parametrize(
    "file",
    [b"", SMALL[:50], SMALL[:-16] + bytes(4) + SMALL[-12:], saved(RED, "JPEG")[:-9], saved(RED, "TIFF")],
    ids=["empty", "cut png", "checksum", "cut jpeg", "tiff"],
)
def test_a_broken_image_becomes_a_note(file):
    text, images = send(file, SMALL)
    assert "Image 1 is not attached: it is damaged" in text
    assert [image.to_bytes() for image in images] == [SMALL]


def test_pixels_are_counted_from_the_header(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_SOURCE_PIXELS", 199)
    assert "it is over 199 pixels" in send(SMALL[:50])[0]


def test_number_and_bytes_are_capped(monkeypatch):
    text, images = send(*[SMALL] * 10)
    assert len(images) == 8 and "from number 9 on are not attached" in text
    assert send(SMALL, max_images=0) == ("Image 1 (1x1, not attached)", [])
    assert "too many could not be read" in send(*[b""] * 6)[0]
    monkeypatch.setattr(providers, "MAX_TOTAL_BYTES", 2 * len(SMALL))
    text, images = send(*[SMALL] * 3)
    assert len(images) == 2 and "bytes for one cell" in text
