"""Gives Matplotlib a fallback font for Chinese, Japanese and Korean, whatever its settings name."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import sys
from typing import Any

from kernelexec_kernel.workers.python import imports

_CJK = re.compile("[\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
_SAMPLES = "中あ한"
_PREFERRED = re.compile(r"(NotoSans(CJK|SC).*|SourceHanSans.*)-Regular|wqy|PingFang|msyh", re.I)
_NOTICE = (
    "Some characters in a chart are drawn as boxes, because no installed font has them. Use other labels, or install "
    "a font on the host: for Chinese, Japanese and Korean, `apt install fonts-noto-cjk`."
)

_fallbacks: dict[str, str] = {}
"""Path to family name. Empty until a label needs one, since these fonts are large."""
_missing: set[object] = set()


def install() -> None:
    imports.after_import("matplotlib.font_manager", _adapt_manager)
    imports.after_import("matplotlib.text", _adapt_text)
    imports.after_import("matplotlib._text_helpers", _adapt_warning)
    logging.getLogger("matplotlib.font_manager").addFilter(lambda record: not str(record.msg).startswith("findfont"))
    logging.getLogger("matplotlib.mathtext").addFilter(_note_missing_symbol)


def take_notices() -> list[str]:
    """About the text that was drawn since the last call."""
    notices = [_NOTICE] if _missing else []
    _missing.clear()
    return notices


def _note_missing_symbol(record: logging.LogRecord) -> bool:
    is_about_glyph = "does not have a glyph" in str(record.msg)
    if is_about_glyph:
        _missing.add(record.msg)
    return not is_about_glyph


def _adapt_warning(module: Any) -> None:
    module.warn_on_missing_glyph = lambda codepoint, *_: _missing.add(codepoint)


def _adapt_manager(module: Any) -> None:
    original = getattr(module.FontManager, "_find_fonts_by_props", None)
    if original is None:  # Fallback fonts came with Matplotlib 3.6.
        return

    @functools.wraps(original)
    def find_fonts(*args: Any, **options: Any) -> list[str]:
        found = original(*args, **options)
        return [*found, *(path for path in _fallbacks if path not in found)]

    module.FontManager._find_fonts_by_props = find_fonts


def _adapt_text(module: Any) -> None:
    original = module.Text._preprocess_math

    @functools.wraps(original)
    def preprocess(text: Any, line: str) -> Any:
        """Every line passes through here before it is measured or drawn."""
        outcome = original(text, line)
        if not line.isascii():
            families = [family for family in map(_provide, _CJK.findall(line)) if family]
            if families and outcome[1] is True:  # A line with a formula is set in one font, with no fallback.
                text.get_fontproperties().set_family(families[0])
        return outcome

    module.Text._preprocess_math = preprocess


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
