"""The session's own folders. Saved paths have marks in their place, since a fork or a woken session has others."""

from __future__ import annotations

import os
import re

from kernelexec_kernel.wire import Message

# No path or environment variable can contain these marks. The shortest comes last, as it begins the others.
_PACKAGES, _SHARED, _HOME, _TEMPORARY, _WORKSPACE = "\0packages", "\0shared", "\0home", "\0tmp", "\0"
_folders: dict[str, str] = {}


def enter_cwd(settings: Message) -> None:
    """Changes a new worker's directory to the session's `cwd`, if it has one."""
    if "cwd" not in settings:
        return
    root, path = settings["workspace"], settings["cwd"]["path"]
    for alias in settings["cwd"]["aliases"]:
        is_mounted = os.path.exists(alias) and os.path.samefile(alias, root)
        if f"{path}/".startswith(f"{alias}/") and not is_mounted:
            path = os.path.relpath(path, alias)
    path = os.path.normpath(os.path.join(root, path))
    try:
        os.makedirs(path, exist_ok=True)
        os.chdir(path)
    except OSError as error:
        os.write(2, os.fsencode(f"The session's cwd, {path}, cannot be entered: {error.strerror}.\n"))
        os._exit(1)
    os.environ["PWD"] = path


def remember(settings: Message) -> None:
    """Takes the session's folders from a new worker's settings and environment."""
    _folders.update({_PACKAGES: settings.get("packages", ""), _SHARED: settings.get("shared_packages") or ""})
    # Elsewhere these two have the same path in every kernel.
    vary = settings.get("sandbox", {}).get("isolation") in ("landlock", "portable")
    _folders.update(
        {_HOME: os.environ.get("HOME", "") if vary else "", _TEMPORARY: os.environ.get("TMPDIR", "") if vary else ""}
    )
    _folders[_WORKSPACE] = os.path.realpath(settings.get("workspace", os.curdir))


def workspace() -> str:
    """Returns the workspace's path, with no link in it."""
    return _folders[_WORKSPACE]


def writable() -> list[str]:
    """Returns the paths of the folders in which cells keep files, if another kernel may have others."""
    return [_folders[mark] for mark in (_WORKSPACE, _HOME, _TEMPORARY) if _folders[mark]]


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
