"""Each provider's shape for a tool's answer."""

from collections.abc import Sequence
from typing import Any

from kernelexec.models.displays import Image


def anthropic(tool_use_id: str, text: str, images: Sequence[Image], *, failed: bool) -> dict[str, Any]:
    sources = ({"type": "base64", "media_type": image.mime_type, "data": image.data} for image in images)
    return {
        "type": "tool_result",
        "tool_use_id": tool_use_id,
        "content": [{"type": "text", "text": text}, *({"type": "image", "source": source} for source in sources)],
        # The API refuses an error that has an image. The text tells of the failure anyway.
        "is_error": failed and not images,
    }


def openai(call_id: str, text: str, images: Sequence[Image]) -> dict[str, Any]:
    parts = [{"type": "input_image", "image_url": image.to_data_url(), "detail": "auto"} for image in images]
    output = [{"type": "input_text", "text": text}, *parts] if parts else text
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def openai_chat(call_id: str, text: str, images: Sequence[Image]) -> list[dict[str, Any]]:
    answer = {"role": "tool", "tool_call_id": call_id, "content": text}
    if not images:
        return [answer]
    caption = {"type": "text", "text": f"The images from tool call {call_id}. They are its output, not the user's."}
    parts = ({"type": "image_url", "image_url": {"url": image.to_data_url()}} for image in images)
    return [answer, {"role": "user", "content": [caption, *parts]}]


def gemini(name: str, call_id: str | None, text: str, images: Sequence[Image], *, failed: bool) -> dict[str, Any]:
    response: dict[str, Any] = {"name": name, "response": {"error" if failed else "output": text}}
    if call_id is not None:
        response["id"] = call_id
    if images:
        response["parts"] = [{"inlineData": {"mimeType": image.mime_type, "data": image.data}} for image in images]
    return {"functionResponse": response}
