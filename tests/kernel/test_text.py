import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec_kernel.text import BoundedText, TerminalCleaner, clean, shorten

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
NOISE = ["a", "é", "word", "\n", "\r", "\r\n", "\b", "\x07", "\x1b[1;31m", "\x1b[K", "\x1b]0;title\x07", "\x1b(B"]
noisy = st.lists(st.sampled_from(NOISE)).map("".join)


@pytest.mark.parametrize(
    ("raw", "read"),
    [
        ("10%\r99%\rdone\n", "done\n"),
        ("a\r\nb\r", "a\nb"),
        ("ab\b\bc", "c"),
        ("a\n\bb", "a\nb"),
        ("\x1b]8;;file\x1b\\link\x1b]8;;\x1b\\", "link"),
    ],
)
def test_text_reads_as_on_a_terminal(raw, read):
    assert clean(raw) == read


@seeded
@given(noisy)
def test_cleaned_text_has_no_control_codes(text):
    assert not set(clean(text)) & set("\r\b\x07\x1b")


@seeded
@given(noisy, st.integers(1, 7))
def test_where_text_is_split_makes_no_difference(text, size):
    cleaner, collected = TerminalCleaner(), BoundedText(10_000)
    for start in range(0, len(text), size):
        collected.add(cleaner.feed(text[start : start + size]))
    assert collected.render() == clean(text)


@seeded
@given(st.lists(st.text("ab\n", max_size=90)), st.integers(50, 200))
def test_every_character_is_kept_or_counted(pieces, limit):
    whole, direct, relayed = "".join(pieces), BoundedText(limit), BoundedText(limit)
    for piece in pieces:
        direct.add(piece)
        relayed.extend(*BoundedText(limit, piece).parts())
    for collected in (direct, relayed):
        text = collected.render()
        assert len(text) <= limit and collected.truncated == (len(whole) > limit)
        if collected.truncated:
            head, count, tail = re.split(r"\n\[\.\.\. ([\d,]+) characters omitted \.\.\.\]\n", text)
            assert whole.startswith(head) and whole.endswith(tail)
            assert len(head) + int(count.replace(",", "")) + len(tail) == len(whole)
        else:
            assert text == whole


@pytest.mark.parametrize("limit", [1, 10, 40])
def test_even_a_tiny_limit_holds(limit):
    assert 0 < len(shorten("x" * 1000, limit)) <= limit
