"""Takes secrets out of the body of an HTTP response, or withholds one that cannot be checked."""

import codecs
import contextlib
import re
import zlib
from collections.abc import AsyncIterator

from kernelexec.network.messages import PIECE_BYTES, Headers, chained, is_small, start_of, values, with_length, without
from kernelexec.network.secrets import Scrubber
from kernelexec.network.upstream import Unreachable

_ZLIB_CODINGS = {b"gzip", b"x-gzip", b"deflate"}
# Only the first is standard. Servers are often set up to send the others for a body that is not encoded.
_NO_CODING = {b"identity", b"", b"none", b"binary", b"7bit", b"8bit", b"utf-8", b"utf8", b"aws-chunked"}
_MOST_CODINGS = 4
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_CHARSET = re.compile(rb"""charset\s*=\s*["']?([\w.:-]{1,40})""")
# In these, the bytes for a character depend on those before it.
_STATEFUL_CHARSETS = ("utf-7", "hz", "punycode", "idna")


async def scrubbed(
    headers: Headers, body: AsyncIterator[bytes], scrubber: Scrubber
) -> tuple[Headers, AsyncIterator[bytes]]:
    """Returns a response's headers and body, with no secret in the body. Raises `Unreachable` to withhold it."""
    if values(headers, b"transfer-encoding"):  # h11 allows only chunks, which outrank a length.
        headers = without(headers, {b"content-length"})
    if values(headers, b"content-length") == [b"0"]:
        return headers, body
    codings = [each for each in values(headers, b"content-encoding") if each not in _NO_CODING]
    if len(codings) > _MOST_CODINGS or not _ZLIB_CODINGS.issuperset(codings):
        raise Unreachable("its response is compressed in a way that cannot be checked for secrets")
    for _ in codings:
        headers, body = without(headers, {b"content-encoding", b"content-length"}), _decompressed(body)
    scrubber = scrubber.also_in(_charsets(headers))
    if is_small(headers):
        whole = scrubber.scrub(await start_of(body))
        return with_length(headers, whole), chained(whole, body)
    clean = scrubber.mask if values(headers, b"content-length") else scrubber.scrub

    async def pieces() -> AsyncIterator[bytes]:
        waiting = b""
        async for piece in body:
            data = clean(waiting + piece)
            ready = len(data) - scrubber.unfinished(data)
            waiting = data[ready:]
            yield data[:ready]
        yield waiting

    return headers, (piece async for piece in pieces() if piece)


def _charsets(headers: Headers) -> set[str]:
    """Returns the character sets that a response declares, and that Python knows."""
    found = set()
    for name in _CHARSET.findall(b",".join(values(headers, b"content-type"))):
        with contextlib.suppress(LookupError):
            found.add(codecs.lookup(name.decode()).name)
    if not found.isdisjoint(_STATEFUL_CHARSETS):
        raise Unreachable("its response has a character set that cannot be checked for secrets")
    return found


async def _decompressed(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        async for piece in body:
            while piece:
                if inflater.eof:  # One gzip stream may follow another.
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield inflater.decompress(piece, PIECE_BYTES)
                piece = inflater.unconsumed_tail or inflater.unused_data
        yield inflater.flush()
    except zlib.error:
        raise Unreachable("its response could not be decompressed") from None
    if not inflater.eof:
        raise Unreachable("its response was cut short")
