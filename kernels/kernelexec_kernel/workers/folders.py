"""Stands marks in for the session's own folders in saved paths, since a fork or a woken session has other folders."""

from __future__ import annotations

import os
import re

from kernelexec_kernel.wire import Message

# No path or environment variable can contain these marks. The shortest comes last, as it begins the others.
_PACKAGES, _SHARED, _HOME, _TEMPORARY, _WORKSPACE = "\0packages", "\0shared", "\0home", "\0tmp", "\0"
_folders: dict[str, str] = {}


def remember(settings: Message) -> None:
    """Takes the session's folders from a new worker's settings, environment and current directory."""
    _folders.update({_PACKAGES: settings.get("packages", ""), _SHARED: settings.get("shared_packages") or ""})
    # Elsewhere these two have the same path in every kernel.
    vary = settings.get("sandbox", {}).get("isolation") == "landlock"
    _folders.update({_HOME: os.environ.get("HOME", "") * vary, _TEMPORARY: os.environ.get("TMPDIR", "") * vary})
    _folders[_WORKSPACE] = os.getcwd()


def workspace() -> str:
    """Returns the folder in which the worker started."""
    return _folders[_WORKSPACE]


def portable(text: str) -> str:
    """Replaces the session's folders at the start of a path, or of each path in a list such as PATH."""
    for mark, folder in _folders.items():
        if folder and folder in text:
            text = re.sub(rf"(?<![^:]){re.escape(folder)}(?![^/:])", mark, text)
    return text


def located(text: str) -> str:
    """Undoes `portable`, with this session's folders."""
    usual = {_HOME: os.path.expanduser("~"), _TEMPORARY: os.environ.get("TMPDIR", "/tmp")}
    for mark, folder in _folders.items():
        text = text.replace(mark, folder or usual.get(mark, ""))
    return text
