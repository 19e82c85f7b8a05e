"""Whatever a kernel sends becomes a checked message or a ProtocolError, in bounded memory."""

import contextlib
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec.kernel import messages, replies
from kernelexec.kernel.transcript import Transcript
from kernelexec_kernel.wire import ProtocolError, encode
from support import cases

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
texts = st.text('\\",:[{a\n\ud800é', max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=6)


class EveryReply(replies.CellReply, replies.SaveReply, replies.VariablesReply, replies.PreloadReply, replies.TextReply):
    type: str = "reply"


VALID = [
    {"type": "spawned", "pid": 1},
    {"type": "failed", "reason": ""},
    {"type": "stream", "name": "stdout", "text": "a", "omitted": 0, "tail": ""},
    {"type": "display", "data": {"text/plain": "a"}, "metadata": {}, "display_id": "a", "dropped": []},
    {"type": "clear", "wait": True},
    {"type": "reply", **EveryReply().model_dump()},
]


def parse(message):
    if message["type"] == "reply":
        return messages.parse_as(messages.adapter(EveryReply), message)
    return messages.parse(message)


def receive(data, size=2**16, **options):
    decoder = messages.MessageDecoder(**options)
    return [each for start in range(0, len(data), size) for each in decoder.feed(data[start : start + size])]


def use(data):
    with contextlib.suppress(ProtocolError):
        for message in map(parse, receive(data)):
            json.dumps(message.model_dump(), allow_nan=False, ensure_ascii=False).encode()
            if isinstance(message, messages.Output):
                Transcript(100, lambda _: None).receive(message)


def weight(value):
    if isinstance(value, dict):
        return len(value) + weight(list(value.values()))
    return 3 + max(len(value) - 1, 0) + sum(map(weight, value)) if isinstance(value, list) else 0


@seeded
@given(st.sampled_from(VALID), st.data())
def test_any_value_in_any_field(message, data):
    assert parse(message).type == message["type"]
    use(encode({**message, data.draw(st.sampled_from(list(message))): data.draw(values)}))


@seeded
@given(st.sampled_from(VALID), st.integers(0, 100), st.integers(0, 5), st.binary(max_size=8))
def test_any_damage_to_the_bytes(message, start, length, junk):
    line = encode(message)
    use(line[:start] + junk + line[start + length :])


@seeded
@given(values, st.integers(1, 9))
def test_values_are_counted_exactly_across_any_split(body, size):
    message = {"type": "a", "body": body}
    assert len(receive(encode(message) * 2, size, max_values=weight(message))) == 2
    with pytest.raises(ProtocolError, match="values"):
        receive(encode(message), size, max_values=weight(message) - 1)


@pytest.mark.parametrize(
    "line",
    cases(
        many_values=b'{"type": "display", "data": {"a": [' + b"[]," * 2_000_000 + b"0]}}",
        many_faults=b'{"type": "reply", "variables": [' + b"{}," * 100_000 + b"0]}",
        deep_and_wide=b'{"type": "display", "data": {"a": ' + b"[" * 300 + b"[]," * 100_000 + b"0" + b"]" * 300 + b"}}",
        infinite=b'{"type": "display", "data": {"a": 1e999}}',
    ),
)
def test_a_costly_message_is_refused_in_little_memory(line):
    parse({"type": "reply"})
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError) as refusal:
            parse(*receive(line + b"\n"))
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()
    # Pydantic keeps its errors where tracemalloc cannot see them.
    assert not refusal.value.__cause__ or refusal.value.__cause__.error_count() < 10
