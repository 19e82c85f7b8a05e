"""Terminal output: no control codes are left, cuts in the stream make no difference, and the bound holds."""

from fuzz import chunking, mutation
from fuzz.targets import Target
from kernelexec_kernel.text import BoundedText, TerminalCleaner, clean

# A backspace reaches no further into earlier pieces than this.
_LONGEST_EXACT = 1000
_LIMIT = 80


def check(data: bytes) -> bool:
    text = data.decode(errors="replace")
    whole = clean(text)
    assert not set(whole) & set("\r\b\x07\x1b")
    assert clean(whole) == whole
    cleaner, roomy, tight = TerminalCleaner(), BoundedText(len(text)), BoundedText(_LIMIT)
    for piece in map(cleaner.feed, chunking.pieces(text)):
        roomy.add(piece)
        tight.add(piece)
    assert roomy.render() == TerminalCleaner().feed(text).lstrip("\r") or len(text) > _LONGEST_EXACT
    assert len(tight.render()) <= _LIMIT
    assert tight.truncated or tight.render() == roomy.render()
    return True


TARGET = Target(
    check,
    lambda: [b"10%\r99%\r\ndone\n", b"ab\b\bc\x07", b"\x1b[1;31mred\x1b(B\x1b[m", b"\x1b]8;;a\x1b\\link\x1b]8;;\x07"],
    mutation.splicing("\r", "\n", "\b", "\x07", "\x1b", "\x1b[", "\x1b]", "\x1b\\", "1;", "m", " ", "word"),
)
