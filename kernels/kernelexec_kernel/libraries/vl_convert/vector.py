"""Runs vl-convert in a child process: its JavaScript engine starts threads, which a snapshot's fork would lose.

This file is also the child's script, so it imports nothing from the kernel.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import pickle
import re
import subprocess
import sys
from typing import Any

LONGEST_EDGE = 2000
PATIENCE = 60
_FONT_FAMILY = re.compile(r"""font-family(?:="[^"]+|='[^']+|:(?:[\w ,-]|'[\w -]+'|"[\w -]+"|&quot;)+)""")
_PIXELS_PER = {"": 1, "px": 1, "pt": 4 / 3, "pc": 16, "in": 96, "cm": 37.8, "mm": 3.78, "em": 16}

font_folders: list[str] = []


def to_png(kind: str, source: Any) -> bytes:
    """Draws a chart as a PNG. `kind` is `svg`, `vega` or `vegalite`. Raises ImportError without vl-convert."""
    return bytes(_in_child("picture", kind, source))


def stand_in(name: str) -> functools.partial[Any]:
    """Returns a function that calls one of vl-convert's in a child process."""
    return functools.partial(_in_child, name)  # Saved sessions may name `_in_child`.


def _in_child(function: str, /, *args: Any, **options: Any) -> Any:
    spec = importlib.util.find_spec("vl_convert")
    if not (spec and spec.origin):
        raise ImportError("vl-convert-python is not installed")
    command = [sys.executable, "-I", "-S", __file__, os.path.dirname(os.path.dirname(spec.origin))]
    request = pickle.dumps((function, args, options, font_folders))
    try:
        child = subprocess.run(command, input=request, capture_output=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        raise ValueError(f"the renderer took more than {PATIENCE} s") from None
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip()
        raise ValueError(reason or f"the renderer ended with code {child.returncode}")
    return pickle.loads(child.stdout)


def _picture(converter: Any, kind: str, source: Any) -> Any:
    if kind != "svg":
        source = getattr(converter, f"{kind}_to_svg")(source, allowed_base_urls=[])
    # The renderer leaves out text whose font is not installed, and its default font seldom is.
    source = _FONT_FAMILY.sub(r"\g<0>, sans-serif", source)
    root = re.search(r"<svg\b[^>]*?(/?)>", source)
    if not root:
        raise ValueError("it has no <svg> element")
    # A browser needs no namespace, and has a white page behind the drawing.
    tag = root[0] if "xmlns=" in root[0] else root[0].replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"')
    tag = tag if "font-family=" in tag else tag.replace("<svg", '<svg font-family="sans-serif"')
    page = '<rect x="-500%" y="-500%" width="1100%" height="1100%" style="fill:#fff;stroke:none"/>'
    edge = _longest_edge(tag)
    source = source[: root.start()] + tag + (page if edge and not root[1] else "") + source[root.end() :]
    return converter.svg_to_png(source.lstrip(), scale=min(1 if kind == "svg" else 2, LONGEST_EDGE / (edge or 1)))


def _longest_edge(tag: str) -> float:
    sides = re.findall(r"""\s(?:width|height)\s*=\s*["']([\d.]+(?:e\+?\d+)?)([a-z]*)["']""", tag)
    lengths = [float(size) * _PIXELS_PER.get(unit, 1) for size, unit in sides]
    if len(lengths) < 2 and (box := re.search(r"""viewBox\s*=\s*["']([^"']+)""", tag)):
        lengths += map(float, box[1].replace(",", " ").split()[2:])
    return max(lengths, default=0)


def _serve() -> None:
    sys.path.append(sys.argv[1])
    converter = importlib.import_module("vl_convert")
    function, args, options, font_folders = pickle.load(sys.stdin.buffer)
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The engine logs to stdout.
    convert = functools.partial(_picture, converter) if function == "picture" else getattr(converter, function)
    try:
        for folder in font_folders:
            converter.register_font_directory(folder)
        with reply:
            pickle.dump(convert(*args, **options), reply)
    except Exception as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve()
