"""Landlock: limits on the files that a process and its descendants may open, with no privileges needed."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox.view import Exposure

# The versions of Landlock's interface that brought each feature.
WITH_TRUNCATE, WITH_DEVICE_IOCTL, WITH_SCOPES, WITH_UNIX_PATHS = 3, 5, 6, 9

EXECUTE, WRITE_FILE, READ_FILE, READ_FOLDER = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TRUNCATE, _DEVICE_IOCTL, _CONNECT_UNIX = 1 << 14, 1 << 15, 1 << 16
_FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | _TRUNCATE | _DEVICE_IOCTL | _CONNECT_UNIX
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_ASK_VERSION, _PATH_RULE = 1, 1

READ = EXECUTE | READ_FILE | READ_FOLDER
WRITE = ~(_MAKE_DEVICES | _DEVICE_IOCTL)
USE_DEVICE = READ_FILE | WRITE_FILE | _TRUNCATE | _DEVICE_IOCTL


def version() -> int:
    """Returns Landlock's ABI version, or 0 where there is no Landlock."""
    try:
        return syscalls.call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(grants: Iterable[tuple[Exposure, int]], abi: int) -> None:
    """Leaves this process the given rights beneath each path, and none elsewhere."""
    if abi < WITH_TRUNCATE:
        raise OSError("Landlock is off, or older than that of Linux 6.2")
    handled = 2 * _TRUNCATE - 1
    if abi >= WITH_DEVICE_IOCTL:
        handled |= _DEVICE_IOCTL
    if abi >= WITH_UNIX_PATHS:
        handled |= _CONNECT_UNIX
    ruleset = _create(handled, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS if abi >= WITH_SCOPES else 0)
    for exposure, rights in grants:
        place = exposure.open()
        allowed = rights & handled & (-1 if os.path.isdir(place) else _FILE_RIGHTS)
        syscalls.call("landlock_add_rule", ruleset, _PATH_RULE, struct.pack("=Qi", allowed, place), 0)
        os.close(place)
    _enforce(ruleset)


def hide_abstract_sockets() -> None:
    """Blocks abstract sockets. They belong to the network namespace, which with the network on is the host's."""
    _enforce(_create(0, _SCOPE_ABSTRACT_SOCKETS))


def _create(file_rights: int, scopes: int) -> int:
    attributes = struct.pack("QQQ", file_rights, 0, scopes)
    return syscalls.call("landlock_create_ruleset", attributes, len(attributes), 0)


def _enforce(ruleset: int) -> None:
    syscalls.call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
