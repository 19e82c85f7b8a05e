"""What macOS has in place of the calls in `linux.py`, which says what they are for."""

import errno
import socket
from collections.abc import Mapping
from pathlib import Path

HAS_INOTIFY = False
PATH_ONLY = 0


def attribute_names(file: int | str) -> list[str]:
    return []


def get_attribute(file: int | str, name: str) -> bytes:
    raise OSError(errno.ENOTSUP, "that needs Linux")


def set_attribute(file: int, name: str, value: bytes | None) -> None:
    raise OSError(errno.ENOTSUP, "that needs Linux")


def allocate(file: int, mode: int, start: int, length: int) -> bool:
    return False


def limit_stalls(listener: socket.socket, seconds: int) -> None:
    """Does nothing, since there is no such option."""


def refuse_new_connections(listener: socket.socket) -> None:
    """Does nothing, since only Linux has a way."""


def jupyter_folder(home: Path, env: Mapping[str, str]) -> Path:
    return home / "Library" / "Jupyter"
