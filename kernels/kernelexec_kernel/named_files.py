"""Which files some code seems to use, for the reads and writes that native code and other programs hide."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

_LONGEST_PATH = 1000
_QUOTED = re.compile(r"""'([^'\n]+)'|"([^"\n]+)\"""")
_NEXT_COMMAND = re.compile(r"[;|&\n(`]+")
# These open no file that their arguments do not name.
_PLAIN_PROGRAM = re.compile(
    r"\s*(?:$|#|\d|(?:\S*python[\d.]* -m )?pip\b|(?:awk|cat|cp|cut|date|df|du|echo|export|file|free|grep|gunzip|head"
    r"|iconv|ls|mkdir|mv|nproc|printf|pwd|rm|sed|sort|tail|touch|tr|true|uname|uniq|unzip|wc|which)(?:\s|$))"
)
_REMOTE = re.compile(r"\w://|\b(?:host|dbname)\s*=|\b(?:curl|wget|ssh|scp|rsync|psql|mysql|git (?:clone|pull|push))\b")


def in_text(text: str) -> Iterator[str]:
    """Yields a string as a path, and whatever it has in quotes, as SQL does."""
    if 0 < len(text) <= _LONGEST_PATH and "\n" not in text:
        yield text
    if "'" in text or '"' in text:
        yield from (single or double for single, double in _QUOTED.findall(text[: 100 * _LONGEST_PATH]))


def in_command(line: str) -> list[str]:
    """Returns the words of a shell's line, any of which may be a path or a pattern."""
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    try:
        return [word for word in words if 0 < len(word) <= _LONGEST_PATH]
    except ValueError:  # A quote is never closed.
        return line.split()


def may_open_any(line: str) -> bool:
    """Tells whether a shell's line may open files that it does not name."""
    return "$" in line or " -r" in line or not all(map(_PLAIN_PROGRAM.match, _NEXT_COMMAND.split(line)))


def names_a_host(code: str) -> bool:
    return bool(_REMOTE.search(code))
