import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec_kernel.text import BoundedText, TerminalCleaner, clean, shorten

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
NOISE = [
    "1",
    "2",
    "%",
    "a,b",
    "█",
    "a",
    "é",
    "word",
    "\n",
    "\r",
    "\r\n",
    "\b",
    "\x07",
    "\x1b[1;31m",
    "\x1b[K",
    "\x1b]0;title\x07",
    "\x1b(B",
]
noisy = st.lists(st.sampled_from(NOISE)).map("".join)


@pytest.mark.parametrize(
    ("raw", "read"),
    [
        ("1it [00:00, 9it/s]\rdone\n", "done\n"),
        ("a\r\r\nb", "a\nb"),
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
    whole = TerminalCleaner()
    assert (collected.render(), cleaner.has_guessed) == (whole.feed(text).lstrip("\r"), whole.has_guessed)


def streamed(text, size):
    cleaner, collected = TerminalCleaner(), BoundedText(10_000)
    for start in range(0, len(text), size):
        collected.add(cleaner.feed(text[start : start + size]))
    return collected.render(), cleaner.has_guessed


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize(
    "data",
    [
        "city,n\rOslo,3\rLima,9\r",
        "1,2\r3,4\r5,6",
        "3\r9\r4\r",
        "row 1\rrow 2\r",
        "share\r10%\r20%\r",
        "epoch loss\r1 0.5\r2 0.4\r",
        "Oslo 3\rLima 9\n",
        "1/2/2020 rent\r1/3/2020 food\r",
        "Dear Ann,\rThank you.\r\rBob\r\nP.S.\n",
        "Training set 80\rTest set 20\r",
        "Cycling 7\rRunning 5\rWalking 3\r",
        "Step 1: mix\rStep 2: bake\r",
        "---\rname: x\rage: 3\r",
        "{\r a: 1,\r b: 2\r}",
        "Title\r \rtext\rmore\r",
        "x" * 2000 + "\ry\r",
        "Title\r\rtext\rmore\r",
        "a,b\r\r\r1,2\n",
        "x" * 2000 + "\r\ry\r",
    ],
    ids=lambda data: repr(data[:20]),
)
def test_lines_that_end_in_a_carriage_return_are_kept(data, size):
    assert streamed(data, size) == (re.sub("\r\n?", "\n", data).lstrip("\n"), False)


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize(
    "frame",
    [
        "\r{}%",
        "Progress: {}%\r",
        "\r{}%\r",
        "\r{}",
        "Done: {}/9\r",
        "\rloss={},acc=0.{}",
        "\r[{}] |████  |",
        "\r\x1b[2Kname {}",
        "\b{}",
    ],
    ids=repr,
)
def test_a_progress_display_collapses_and_that_is_reported(frame, size):
    frames = [frame.format(step, step) for step in range(10)]
    assert streamed("".join(frames), size) == (clean(frames[-1]), True)


@pytest.mark.parametrize("size", [1, 10_000])
def test_a_tqdm_bar_collapses_with_no_report_and_leaves_the_text_before_it(size):
    first, last = " 0%| | 0/2 [00:00<?, ?it/s]", "100%|#| 2/2 [00:01<00:00,  1.52s/it]"
    assert streamed(f"Fit:\r{first}\r    \r{last}\r{last}\n", size) == (f"Fit:\n{last}\n", False)


@seeded
@given(noisy, st.integers(1, 7))
def test_no_text_vanishes_unreported(text, size):
    shown, has_guessed = streamed(text, size)
    printed = re.sub(r"\x1b\[1;31m|\x1b\[K|\x1b]0;title|\x1b\(B|[\x07\x08\s]", "", text)
    assert has_guessed or "".join(shown.split()) == printed


def test_a_whole_text_keeps_what_could_be_data():
    assert clean("10%\r20%\r70%\n") == "10%\n20%\n70%\n"


def test_a_cut_leaves_whole_rows():
    rows = [f"{number}\t{number * 1001}" for number in range(1000)]
    assert all(line in rows or "omitted" in line for line in shorten("\n".join(rows), 500).split("\n"))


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
