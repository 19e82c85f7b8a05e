"""The files, programs and connections that the running cell uses, as Python's audit events tell."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kernelexec_kernel import named_files

_MOST = 2000
_SYSTEM = ("/usr/", "/etc/", "/proc/", "/sys/", "/dev/", "/lib", "/var/cache/", "/run/")
_CLUTTER = ("/site-packages/", "/__pycache__/", "/.cache/", "/.config/", "/.matplotlib/", "/.ipython/", "/<cell ")


class Events:
    """Paths are absolute, as the cell sees them."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.replaced: set[str] = set()
        """These were emptied before they were read."""
        self.written: set[str] = set()
        self.listed: set[str] = set()
        self.patterns: set[str] = set()
        """Files were looked for by these. The folders that this took are not in `listed`."""
        self.named: set[str] = set()
        """These were given to a command or a database, and may be patterns."""
        self.may_open_any = self.has_connected = self.names_a_host = False

    def _open(self, path: Any, mode: object, flags: int) -> None:
        if (path := _own_path(path)) and len(self.read) + len(self.written) < _MOST:
            if flags & (os.O_TRUNC | os.O_EXCL) and path not in self.read:
                self.replaced.add(path)
            elif path not in self.replaced:
                self.read.add(path)
            if flags & (os.O_WRONLY | os.O_RDWR):
                self.written.add(path)
        elif path:
            self.may_open_any = True

    def _rename(self, source: Any, target: Any, *_: object) -> None:
        self._open(source, None, os.O_RDWR)
        self._open(target, None, os.O_WRONLY | os.O_TRUNC)

    def _list(self, path: Any) -> None:
        caller = sys._getframe(2)
        module = caller.f_globals.get("__name__", "")
        is_search = module == "glob" or (module == "pathlib" and caller.f_code.co_name != "iterdir")
        is_import = caller.f_code.co_filename.startswith("<frozen importlib")
        if not (is_import or is_search) and len(self.listed) < _MOST and (path := _own_path(path or ".")):
            self.listed.add(path)

    def _search(self, folder: Any, pattern: Any) -> None:
        whole = _own_path(os.path.join(glob.escape(os.fsdecode(folder or ".")), os.fsdecode(pattern)))
        if whole and len(self.patterns) < _MOST:
            self.patterns.add(whole)

    def _remove(self, path: Any, folder: int | None) -> None:
        if folder in (None, -1) and (path := _own_path(path)) and len(self.written) < _MOST:
            self.written.add(path)

    def _database(self, path: Any) -> None:
        self.named.add(os.fsdecode(path).removeprefix("file:").partition("?")[0])

    def _start(self, program: object, arguments: Any, *_: object) -> None:
        words = [os.fsdecode(arguments)] if isinstance(arguments, (str, bytes)) else list(map(os.fsdecode, arguments))
        self._command(words[2] if words[1:2] == ["-c"] and words[0].endswith("sh") else " ".join(words))
        self.named.update(words[1:_MOST])

    def _command(self, line: Any) -> None:
        line = os.fsdecode(line)
        if not line.startswith(("fc-list", "uname ", "lscpu")):  # Libraries run these for themselves.
            self.named.update(named_files.in_command(line)[:_MOST])
            self.may_open_any |= named_files.may_open_any(line)
            self.names_a_host |= named_files.names_a_host(line)

    def _connect(self, connection: Any, *_: object) -> None:
        self.has_connected |= getattr(connection, "family", None) != socket.AF_UNIX


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": Events._open,
    "os.rename": Events._rename,
    "os.listdir": Events._list,
    "os.scandir": Events._list,
    "os.remove": Events._remove,
    "os.walk": lambda events, top, *_: events._search(top, "**/*"),
    "pathlib.Path.walk": lambda events, top, *_: events._search(top, "**/*"),
    "glob.glob/2" if sys.version_info >= (3, 10) else "glob.glob": (
        lambda events, pattern, is_recursive, folder=None, *_: events._search(folder, pattern)
    ),
    "pathlib.Path.glob": Events._search,
    "pathlib.Path.rglob": lambda events, folder, pattern: events._search(folder, f"**/{pattern}"),
    "os.system": Events._command,
    "sqlite3.connect": Events._database,
    "subprocess.Popen": Events._start,
    **dict.fromkeys(("socket.connect", "socket.sendto", "http.client.send"), Events._connect),
}
_running: list[Events] = []


@contextlib.contextmanager
def recorded(events: Events) -> Iterator[None]:
    _install()
    _running[:] = [events]
    try:
        yield
    finally:
        _running.clear()


@functools.cache
def _install() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _HANDLERS and _running:
            try:  # noqa: SIM105, since `_list` counts frames.
                _HANDLERS[event](_running[0], *arguments)
            except Exception:  # An error here would be raised in the cell.
                pass

    sys.addaudithook(hook)


def _own_path(path: Any) -> str | None:
    """Returns a path made absolute, unless it is the system's or a library's."""
    if isinstance(path, int):
        return None
    whole: str = os.path.abspath(os.fsdecode(path))
    is_installed = whole.startswith((*_SYSTEM, f"{sys.base_prefix}/lib", f"{sys.prefix}/lib"))
    return None if is_installed or any(part in f"{whole}/" for part in _CLUTTER) else whole
