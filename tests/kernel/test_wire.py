import contextlib
import os
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec_kernel.wire import Channel, Decoder, ProtocolError, encode

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)


@seeded
@given(st.lists(values, max_size=4), st.integers(1, 50), st.booleans())
def test_messages_survive_any_split(bodies, size, scrub):
    sent = [{"type": "test", "body": body} for body in bodies]
    data, decoder = b"".join(map(encode, sent)), Decoder(scrub=scrub)
    assert [each for start in range(0, len(data), size) for each in decoder.feed(data[start : start + size])] == sent


@pytest.mark.parametrize("line", [b"", b"[]", b"{}", b'{"type": 1}', b"\xff", pytest.param(b"[" * 10**5, id="deep")])
def test_what_is_no_message_is_refused(line):
    with pytest.raises(ProtocolError):
        Decoder().feed(line + b"\n")


def test_a_message_is_refused_as_soon_as_it_is_too_large():
    decoder = Decoder(limit=20)
    assert len(decoder.feed(encode({"type": "a"}) * 9 + b" " * 20)) == 9
    with pytest.raises(ProtocolError, match="20 bytes"):
        decoder.feed(b" ")


def test_what_strict_json_refuses_is_replaced():
    data = encode({"type": "a", "body": [float("nan"), "\ud800 😀"]})
    assert Decoder(scrub=True).feed(data)[0]["body"] == [None, "? 😀"]


def test_a_channel_carries_descriptors_and_reports_its_end(tmp_path):
    sender, receiver = map(Channel, socket.socketpair())
    with contextlib.closing(receiver), open(tmp_path / "file", "w") as file:
        with contextlib.closing(sender):
            sender.send({"type": "a"}, [file.fileno()])
        assert receiver.receive() == {"type": "a"}
        assert os.path.sameopenfile(receiver.descriptors[0], file.fileno())
        assert not os.get_inheritable(receiver.descriptors[0])
        with pytest.raises(EOFError):
            receiver.receive()
