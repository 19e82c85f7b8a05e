"""What all of the models share."""

import base64
from typing import Annotated

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, WithJsonSchema

_LONGEST_IN_REPR = 60


def from_base64(text: str) -> bytes:
    """Decodes base64 whose lines may be wrapped. Any other stray character is a `ValueError`."""
    return base64.b64decode("".join(text.split()), validate=True)


def _to_bytes(value: object) -> bytes:
    if isinstance(value, str):
        return from_base64(value)
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ValueError("it should be bytes")
    return bytes(value)


Binary = Annotated[
    bytes,
    PlainValidator(_to_bytes),
    PlainSerializer(lambda value: base64.b64encode(value).decode(), when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
"""These are bytes, which are base64 in JSON."""


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


def brief(text: str) -> str:
    """Returns a field, as a `repr` shows it."""
    return repr(text if len(text) <= _LONGEST_IN_REPR else f"{text[:_LONGEST_IN_REPR]}…")
