import io

import PIL.Image
import pytest

from kernelexec.models.presenting.providers import for_model
from support import cases, run_ok

pytestmark = pytest.mark.slow

# It is stored on its side. Upright it is tall, and white on top.
PHOTO = """
import PIL.Image, PIL.ImageOps, IPython.display, shutil
p = PIL.Image.new('RGB', (80, 40)); p.paste('white', (0, 0, 40, 40))
exif = PIL.Image.Exif(); exif[0x0112] = 6
for kind in 'jpg', 'png', 'webp': p.save(f'photo.{kind}', exif=exif)
"""


@pytest.mark.parametrize(
    "code",
    cases(
        pillow="PIL.Image.open('photo.jpg')",
        shown="PIL.Image.open('photo.webp').show()",
        derived="PIL.Image.open('photo.png').convert('L').resize((40, 20))",
        put_right="PIL.ImageOps.exif_transpose(PIL.Image.open('photo.jpg'))",
        turned_by_hand="PIL.Image.open('photo.jpg').rotate(-90, expand=True).resize((20, 40))",
        ipython="IPython.display.Image('photo.jpg')",
        written="shutil.copy('photo.webp', 'copy.webp')",
    ),
)
def test_a_photo_reaches_the_model_upright(shared, code):
    run_ok(shared, PHOTO)
    _, (image,) = for_model(run_ok(shared, code))
    seen = PIL.Image.open(io.BytesIO(image.to_bytes()))
    assert (seen.height, seen.getexif().get(0x0112, 1)) == (2 * seen.width, 1)
    assert seen.convert("L").getpixel((seen.width - 2, 2)) > 200 > seen.convert("L").getpixel((2, seen.height - 2))
