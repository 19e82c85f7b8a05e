"""The headers and the body of an HTTP message."""

from collections.abc import AsyncIterator, Iterable

WHOLE_BODY_BYTES = 2**20
"""A body up to this size is read whole, so that its length can change. Only such a request's can get a secret."""
PIECE_BYTES = 2**18

Headers = list[tuple[bytes, bytes]]


def values(headers: Headers, name: bytes) -> list[bytes]:
    """Returns a header's values in lower case, whether they came as a list or on several lines."""
    return [each.strip() for key, line in headers if key.lower() == name for each in line.lower().split(b",")]


def is_small(headers: Headers) -> bool:
    given = {name.lower(): value for name, value in headers}
    return (
        b"transfer-encoding" not in given
        and int(given.get(b"content-length", WHOLE_BODY_BYTES + 1)) <= WHOLE_BODY_BYTES
    )


def without(headers: Iterable[tuple[bytes, bytes]], names: set[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def with_length(headers: Headers, body: bytes) -> Headers:
    return [*without(headers, {b"content-length"}), (b"Content-Length", b"%d" % len(body))]


async def start_of(body: AsyncIterator[bytes]) -> bytes:
    """Reads a whole body, or stops once it has more than `WHOLE_BODY_BYTES`."""
    start = bytearray()
    while len(start) <= WHOLE_BODY_BYTES and (piece := await anext(body, None)) is not None:
        start += piece
    return bytes(start)


async def chained(start: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    if start:
        yield start
    async for piece in rest:
        yield piece
