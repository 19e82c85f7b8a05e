"""A result as text and images that any model accepts, in each provider's shape for a tool's answer."""

import base64
from collections.abc import Sequence
from typing import Any

from kernelexec.models.displays import Image
from kernelexec.models.outcome import Outcome
from kernelexec.models.presenting.text import MAX_CHARS, check_count, to_text

MAX_IMAGES = 8
MAX_TOTAL_BYTES = 10_000_000
_MOST_FAILURES = 5


def for_model(result: Outcome, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES) -> tuple[str, list[Image]]:
    """Returns text that is never blank, and PNG or JPEG images within every provider's limits."""
    check_count("max_images", max_images, least=0)
    attached, notes = attach(result.images, max_images) if result.images and max_images else ({}, [])
    return to_text(result, max_chars, notes=notes, attached=attached), list(attached.values())


def attach(images: Sequence[Image], max_images: int) -> tuple[dict[int, Image], list[str]]:
    """Returns the images to send, by number, and why the others stay behind."""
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


def caption(call_id: str | None) -> str:
    """Returns the text for images that go in a user's message, since their tool's answer cannot hold them."""
    return f"The images from tool call {call_id}. They are its output, not the user's."


def to_anthropic(tool_use_id: str, text: str, images: Sequence[Image], *, failed: bool) -> dict[str, Any]:
    sources = ({"type": "base64", "media_type": image.mime_type, "data": image.data} for image in images)
    return {
        "type": "tool_result",
        "tool_use_id": tool_use_id,
        "content": [{"type": "text", "text": text}, *({"type": "image", "source": source} for source in sources)],
        # The API refuses an error that has an image. The text tells of the failure anyway.
        "is_error": failed and not images,
    }


def to_openai(call_id: str, text: str, images: Sequence[Image]) -> dict[str, Any]:
    parts = [{"type": "input_image", "image_url": image.to_data_url(), "detail": "auto"} for image in images]
    output = [{"type": "input_text", "text": text}, *parts] if parts else text
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def to_openai_chat(call_id: str, text: str, images: Sequence[Image]) -> list[dict[str, Any]]:
    answer = {"role": "tool", "tool_call_id": call_id, "content": text}
    if not images:
        return [answer]
    parts = ({"type": "image_url", "image_url": {"url": image.to_data_url()}} for image in images)
    return [answer, {"role": "user", "content": [{"type": "text", "text": caption(call_id)}, *parts]}]


def to_gemini(name: str, call_id: str | None, text: str, images: Sequence[Image], *, failed: bool) -> dict[str, Any]:
    response: dict[str, Any] = {"name": name, "response": {"error" if failed else "output": text}}
    if call_id is not None:
        response["id"] = call_id
    if images:
        response["parts"] = [{"inlineData": {"mimeType": image.mime_type, "data": image.data}} for image in images]
    return {"functionResponse": response}
