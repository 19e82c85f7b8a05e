"""Gives Matplotlib a fallback font for Chinese, Japanese and Korean, whatever its settings name."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any

_CJK = re.compile("[\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
_SAMPLES = "中あ한"
_PREFERRED = re.compile(r"(NotoSans(CJK|SC).*|SourceHanSans.*)-Regular|wqy|PingFang|msyh", re.I)
_NOTICE = (
    "Some characters in a chart are drawn as boxes, because no installed font has them. Use other labels, or install "
    "a font on the host: for Chinese, Japanese and Korean, `apt install fonts-noto-cjk`."
)

_fallbacks: dict[str, str] = {}
"""This maps paths to family names. It is empty until a label needs a font, since these fonts are large."""
_missing: set[object] = set()


def take_notices() -> list[str]:
    """Returns notices about the text that was drawn since the last call."""
    notices = [_NOTICE] if _missing else []
    _missing.clear()
    return notices


def note_missing(glyph: object) -> None:
    """Records that a character could not be drawn."""
    _missing.add(glyph)


def with_fallbacks(paths: list[str]) -> list[str]:
    """Returns the paths of a text's fonts, followed by those of the fallback fonts."""
    return [*paths, *(path for path in _fallbacks if path not in paths)]


def provide_for_line(preprocessed: tuple[str, object], text: Any, line: str) -> None:
    """Finds fonts for a line of a Matplotlib text, before it is measured or drawn."""
    if not line.isascii():
        families = [family for family in map(_provide, _CJK.findall(line)) if family]
        if families and preprocessed[1] is True:  # A line with a formula is set in one font, with no fallback.
            text.get_fontproperties().set_family(families[0])


@functools.cache
def _provide(character: str) -> str | None:
    """Adds a font that has `character` to the fallbacks, and returns its family."""
    manager = sys.modules["matplotlib.font_manager"]
    path = next((path for path in (*_fallbacks, *_installed()) if _has(path, character)), None)
    if path and path not in _fallbacks:
        manager.fontManager.addfont(path)
        _fallbacks[path] = manager.get_font(path).family_name
    return _fallbacks[path] if path else None


@functools.cache
def _installed() -> list[str]:
    # Not Matplotlib's list, which is a cache that may be older than the font.
    paths = set(sys.modules["matplotlib.font_manager"].findSystemFonts())
    usable = (path for path in paths if _has(path, _SAMPLES))
    return sorted(usable, key=lambda path: (not _PREFERRED.search(os.path.basename(path)), path))


def _has(path: str, characters: str) -> bool:
    with contextlib.suppress(OSError, RuntimeError):
        font = sys.modules["matplotlib.ft2font"].FT2Font(path)
        return bool(font.scalable) and any(font.get_char_index(ord(each)) for each in characters)
    return False
