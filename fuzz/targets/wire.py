"""JSON lines: only `ProtocolError`, the same messages however the stream is cut, and limits that hold."""

import json
from collections.abc import Callable

from fuzz import chunking, mutation, samples
from fuzz.targets import Target
from kernelexec.kernel import messages
from kernelexec_kernel import wire

_MAX_BYTES = 2000
_MAX_VALUES = 400


def check(data: bytes) -> bool:
    plain = _decode_both_ways(lambda: wire.Decoder(_MAX_BYTES), data)
    if plain is not None:
        assert max(map(len, data.split(b"\n"))) <= _MAX_BYTES
        assert len(plain) == data.count(b"\n")
    for message in _decode_both_ways(lambda: messages.MessageDecoder(_MAX_VALUES), data) or ():
        assert _count(message) <= _MAX_VALUES
        json.dumps(message, ensure_ascii=False).encode()
    return bool(plain)


def _decode_both_ways(make: Callable[[], wire.Decoder], data: bytes) -> list[wire.Message] | None:
    whole = _decode(make(), [data])
    assert whole == _decode(make(), chunking.pieces(data))
    return whole


def _decode(decoder: wire.Decoder, chunks: list[bytes]) -> list[wire.Message] | None:
    try:
        return [message for chunk in chunks for message in decoder.feed(chunk)]
    except wire.ProtocolError:
        return None


def _count(value: object) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count, parts))


TARGET = Target(
    check,
    lambda: [mutation.to_lines(*each) for each in samples.CONVERSATIONS],
    mutation.splicing("\\\\", '\\"', "\\", '"', "\\ud800", "\\uDC00", "\n", "[0,0,0,0,0,0,0,0],", '"a":{},', "NaN"),
)
