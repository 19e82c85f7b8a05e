"""One raster image for each chart, whichever library made it."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import html
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from kernelexec_kernel.workers.python import library

Bundle = dict[str, Any]

_KINDS = re.compile(r"application/vnd\.(\w+)\.v\d+[+.]json|image/(svg)\+xml")
_MOST_LINES = 12
_LONGEST_LINE = 400

steps: dict[Callable[[], None], None] = {}
"""These have to be taken when the running cell ends. Most cells make no chart, and then there are none."""
_files: list[str] = []
_shown: set[bytes] = set()
_shown_by_saving: set[bytes] = set()


class NoPictureError(Exception):
    """A renderer raises this for a chart that it will not draw. The message is the notice."""


def install(shell: Any) -> None:
    shell.display_pub.publish = _with_images(shell.display_pub.publish)
    shell.displayhook.write_format_data = _with_images(shell.displayhook.write_format_data)


def schedule(step: Callable[[], None]) -> None:
    """Has a step run when the cell ends, once however often it is asked for."""
    steps[step] = None


def note_file(path: str | None) -> None:
    """Records a file in which a chart has been saved, so that the result does not show it again."""
    if path:
        _files.append(path)


def finish_cell(workspace: str) -> list[str]:
    """Shows what is left, and returns the files in which this cell's charts were saved, relative to `workspace`."""
    try:
        if steps:
            with contextlib.ExitStack() as every:  # Even after one has failed.
                while steps:
                    every.callback(steps.popitem()[0])
        return [_relative(path, workspace) for path in _files]
    finally:
        _files.clear()


def _relative(path: str, workspace: str) -> str:
    """Compares folders and not their names, since the workspace is mounted at several paths."""
    with contextlib.suppress(OSError):
        for folder in Path(path).parents:
            if folder.samefile(workspace):
                return os.path.relpath(path, folder)
    return path


def file_path(target: Any) -> str | None:
    """Returns the path that a name or an open file leads to, or None for a buffer."""
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    return os.path.realpath(os.fsdecode(name)) if name and isinstance(name, (str, os.PathLike)) else None


def publish(data: Bundle) -> None:
    shell: Any = get_ipython()
    shell.display_pub.publish(data)


def show_saved(data: Bundle, target: Any) -> None:
    """Shows a browser's chart that was saved as a picture, unless it has been displayed already."""
    (source,) = data.values()
    if (key := digest(source)) not in _shown:
        publish(data)
        _shown_by_saving.add(key)
        schedule(_shown_by_saving.clear)
    note_file(file_path(target))


def _with_images(plain_publish: Callable[..., None]) -> Callable[..., None]:
    """Adds a raster image to each display that is made for a browser."""

    def publish_with_image(data: Bundle, metadata: Bundle | None = None, *args: Any, **options: Any) -> None:
        matches = filter(None, (_KINDS.fullmatch(str(mime_type)) for mime_type in data))
        found = next((each for each in matches if (each[1] or each[2]) in library.known.renderers), None)
        if found and not (data.get("image/png") or data.get("image/jpeg")):
            source = data[found[0]]
            if (key := digest(source)) in _shown_by_saving:
                _shown_by_saving.remove(key)
                return
            _shown.add(key)
            schedule(_shown.clear)
            forms, extras = _draw(found[1] or found[2], source)
            data, metadata = {**data, **forms}, {**(metadata or {}), "kernelexec": extras}
        plain_publish(data, metadata, *args, **options)

    return publish_with_image


def _draw(kind: str, source: Any) -> tuple[Bundle, Bundle]:
    """Returns more forms for the display, and what the host should know about them."""
    renderer = library.known.renderers[kind]
    try:
        lines = [line[:_LONGEST_LINE] for line in itertools.islice(renderer.summarise(source), _MOST_LINES)]
    except Exception:  # A cell can display anything under these types.
        lines = [f"A malformed {kind} chart"]
    summary = {"text/plain": "\n".join(lines)}
    try:
        image, extras = renderer.draw(source)
    except ImportError:
        return summary, {"notices": [f"A chart was returned as text. For an image, `pip install {renderer.package}`."]}
    except NoPictureError as error:
        return summary, {"notices": [str(error)]}
    except Exception as error:
        reason = " ".join(str(error).split("\n    at ")[0].split())[:300]
        return summary, {"notices": [f"A chart could not be drawn, and was returned as text: {reason}"]}
    return {**summary, "image/png": base64.b64encode(image).decode()}, extras


def digest(source: Any) -> bytes:
    return hashlib.sha256(ascii(source).encode()).digest()


def title_of(owner: dict[str, Any]) -> str:
    title = owner.get("title") or ""
    return plain(title.get("text") or "" if isinstance(title, dict) else title)


def plain(markup: object) -> str:
    text = re.sub(r"<br\s*/?>", "\n", str(markup))
    # Within a line these are exponents and indices, and at its start a way to make a subtitle small.
    text = re.sub(r"(?<=[\w)])<su([pb])>", lambda found: "^" if found[1] == "p" else "_", text)
    return html.unescape(re.sub(r"</?(b|i|em|strong|sup|sub|span|a)\b[^>]*>", "", text))
