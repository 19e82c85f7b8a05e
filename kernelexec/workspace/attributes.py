"""A file's extended attributes in the `user.` namespace, which only Linux's calls are used for."""

import contextlib
import errno
import os
import sys
from collections.abc import Mapping

MAX_BYTES = 4000
"""A file's names and values together can have this many bytes, which is about what ext4 can store."""
_PREFIX = "user."


def read(file: int | str) -> dict[str, str]:
    """Returns the attributes that fit in `MAX_BYTES`, without their prefix. A link is not followed."""
    found: dict[str, str] = {}
    if sys.platform == "linux":
        room, follow = MAX_BYTES, isinstance(file, int)
        with contextlib.suppress(OSError):
            for name in os.listxattr(file, follow_symlinks=follow):
                if name.startswith(_PREFIX) and room > 0:
                    value = os.getxattr(file, name, follow_symlinks=follow)
                    if (room := room - len(name) - len(value)) >= 0:
                        found[os.fsencode(name[len(_PREFIX) :]).decode(errors="replace")] = value.decode(
                            errors="replace"
                        )
    return found


def write(file: int, attributes: Mapping[str, str]) -> None:
    """Adds attributes to an open file. Raises `OSError` if its file system cannot store them."""
    if sum(len(f"{_PREFIX}{name}{value}".encode()) for name, value in attributes.items()) > MAX_BYTES:
        raise OSError(errno.E2BIG, f"they have more than {MAX_BYTES:,} bytes")
    for name, value in attributes.items():
        if sys.platform == "linux":
            os.setxattr(file, _PREFIX + name, value.encode())
        else:
            raise OSError(errno.ENOTSUP, "that needs Linux")


def replace(file: int, attributes: Mapping[str, str]) -> None:
    """Leaves an open file with these attributes and no others. Raises as `write` does."""
    present = read(file)
    if sys.platform == "linux":
        for name in present.keys() - attributes.keys():
            os.removexattr(file, _PREFIX + name)
    write(file, {name: value for name, value in attributes.items() if present.get(name) != value})
