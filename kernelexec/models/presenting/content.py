"""A result as text and images that any model accepts."""

import base64
from collections.abc import Sequence

from kernelexec.models.displays import Image
from kernelexec.models.outcome import Outcome
from kernelexec.models.presenting.text import MAX_CHARS, check_count, to_text

MAX_IMAGES = 8
MAX_TOTAL_BYTES = 10_000_000
_MOST_FAILURES = 5


def for_model(result: Outcome, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES) -> tuple[str, list[Image]]:
    """Text that is never blank, and PNG or JPEG images within every provider's limits."""
    check_count("max_images", max_images, least=0)
    attached, notes = _attach(result.images, max_images) if result.images and max_images else ({}, [])
    return to_text(result, max_chars, notes=notes, attached=attached), list(attached.values())


def _attach(images: Sequence[Image], max_images: int) -> tuple[dict[int, Image], list[str]]:
    """The images to send, by number, and why the others stay behind."""
    from kernelexec.models.presenting import pictures  # Pillow is slow to import.

    attached: dict[int, Image] = {}
    notes: list[str] = []
    room = MAX_TOTAL_BYTES
    for number, image in enumerate(images, 1):
        rest = f"Images from number {number} on are not attached"
        if len(attached) == max_images:
            return attached, [*notes, f"{rest}: the limit is {max_images} for one cell."]
        if len(notes) == _MOST_FAILURES:
            return attached, [*notes, f"{rest}: too many could not be read."]
        try:
            mime_type, content, (width, height) = pictures.make_portable(image.data, (image.width, image.height))
        except pictures.UnusableImageError as error:
            notes.append(f"Image {number} is not attached: it {error}.")
            continue
        room -= len(content)
        if room < 0:
            return attached, [*notes, f"{rest}: the limit is {MAX_TOTAL_BYTES:,} bytes for one cell."]
        data = base64.b64encode(content).decode()
        attached[number] = image.model_copy(
            update={"mime_type": mime_type, "data": data, "width": width, "height": height}
        )
    return attached, notes
