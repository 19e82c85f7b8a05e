"""Linux's own calls. `portable.py` has the same names."""

import ctypes
import errno
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from kernelexec_kernel.platforms.linux.syscalls import libc

HAS_INOTIFY = True
PATH_ONLY = os.O_PATH if os.path.isdir("/proc/self/fd") else 0
"""This flag opens an entry as a place, which /proc then gives a path to. It is 0 where that cannot be done."""
_SO_BINDTOIFINDEX, _NO_INTERFACE = 62, 2**31 - 1


def attribute_names(file: int | str) -> list[str]:
    """Returns the names of a file's extended attributes. A link is not followed."""
    return os.listxattr(file, follow_symlinks=isinstance(file, int))


def get_attribute(file: int | str, name: str) -> bytes:
    return os.getxattr(file, name, follow_symlinks=isinstance(file, int))


def set_attribute(file: int, name: str, value: bytes | None) -> None:
    """Sets an extended attribute, or with None removes it."""
    if value is None:
        os.removexattr(file, name)
    else:
        os.setxattr(file, name, value)


def allocate(file: int, mode: int, start: int, length: int) -> bool:
    """Calls `fallocate`, of which Python has only the mode that resizes. Returns whether it is supported."""
    if libc.fallocate(file, mode, ctypes.c_int64(start), ctypes.c_int64(length)) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(number, os.strerror(number))
    return False


def limit_stalls(listener: socket.socket, seconds: int) -> None:
    """Ends each connection whose peer takes none of the data that waits for it."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


def refuse_new_connections(listener: socket.socket) -> None:
    """Refuses each request to connect, while connections that have begun still arrive.

    This ties the listener to an interface that does not exist, which unlike a socket filter needs no privilege.
    """
    listener.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_INTERFACE)


def jupyter_folder(home: Path, env: Mapping[str, str]) -> Path:
    """Returns where Jupyter keeps a user's data by default."""
    return Path(env.get("XDG_DATA_HOME") or home / ".local" / "share", "jupyter")
