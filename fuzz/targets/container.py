"""A container's attached streams: each frame's bytes reach their own stream, however they are cut."""

import asyncio
import struct
from typing import Any, cast

from fuzz import chunking, mutation, samples
from fuzz.targets import Target
from kernelexec.platforms.container.link import AttachedLink
from kernelexec_kernel.text import BoundedText

_STDOUT, _STDERR = 1, 2
_loop = asyncio.new_event_loop()


class _Listener:
    """What a link needs of its kernel."""

    def __init__(self) -> None:
        self.stderr = BoundedText(100)
        self.heard: list[Any] = []
        self.ended = False

    def enforce(self, violation: object) -> None:
        self.heard.append(violation)

    def add_notice(self, notice: object) -> None:
        self.heard.append(notice)

    def on_end(self, reason: str) -> None:
        self.ended = True


def check(data: bytes) -> bool:
    whole = _hear([data])
    for other in (_hear(chunking.pieces(data)), _hear([_frame(_STDOUT, _stdout_of(data))])):
        assert whole.ended == other.ended
        # A bad message takes with it the good ones that came in the same read.
        common = min(len(whole.heard), len(other.heard)) if whole.ended else None
        assert whole.heard[:common] == other.heard[:common]
    assert len(whole.stderr.render()) <= 100
    return bool(whole.heard) and not whole.ended


def _hear(chunks: list[bytes]) -> _Listener:
    async def deliver() -> None:
        link = AttachedLink(cast(Any, None), cast(Any, listener), "limit", cast(Any, None))
        link.stderr, link._on_message, link._on_end = listener.stderr, listener.heard.append, listener.on_end
        for chunk in chunks:
            link.data_received(chunk)

    listener = _Listener()
    _loop.run_until_complete(deliver())
    return listener


def _frame(stream: int, content: bytes) -> bytes:
    return struct.pack(">BxxxI", stream, len(content)) + content


def _stdout_of(data: bytes) -> bytes:
    found = b""
    while len(data) >= 8:
        end = 8 + int.from_bytes(data[4:8])
        found += data[8:end] if data[0] == _STDOUT else b""
        data = data[end:]
    return found


def seeds() -> list[bytes]:
    kill = {"type": "out_of_memory", "is_cause": True}
    streams = (mutation.to_lines(*each, kill) for each in samples.CONVERSATIONS)
    between = _frame(_STDERR, "é\n".encode()) + _frame(_STDOUT, b"")
    return [_frame(_STDOUT, each[:9]) + between + _frame(_STDOUT, each[9:]) for each in streams]


TARGET = Target(check, seeds)
