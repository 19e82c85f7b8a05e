"""A file's extended attributes in the `user.` namespace."""

import contextlib
import errno
import os
from collections.abc import Mapping

from kernelexec.system import native

MAX_BYTES = 4000
"""A file's names and values together can have this many bytes, which is about what ext4 can store."""
_PREFIX = "user."


def read(file: int | str) -> dict[str, str]:
    """Returns the attributes that fit in `MAX_BYTES`, without their prefix. A link is not followed."""
    found: dict[str, str] = {}
    room = MAX_BYTES
    with contextlib.suppress(OSError):
        for name in native.attribute_names(file):
            if name.startswith(_PREFIX) and room > 0:
                value = native.get_attribute(file, name)
                if (room := room - len(name) - len(value)) >= 0:
                    found[os.fsencode(name[len(_PREFIX) :]).decode(errors="replace")] = value.decode(errors="replace")
    return found


def write(file: int, attributes: Mapping[str, str]) -> None:
    """Adds attributes to an open file. Raises `OSError` if its file system cannot store them."""
    if sum(len(f"{_PREFIX}{name}{value}".encode()) for name, value in attributes.items()) > MAX_BYTES:
        raise OSError(errno.E2BIG, f"they have more than {MAX_BYTES:,} bytes")
    for name, value in attributes.items():
        native.set_attribute(file, _PREFIX + name, value.encode())


def replace(file: int, attributes: Mapping[str, str]) -> None:
    """Leaves an open file with these attributes and no others. Raises as `write` does."""
    present = read(file)
    for name in present.keys() - attributes.keys():
        native.set_attribute(file, _PREFIX + name, None)
    write(file, {name: value for name, value in attributes.items() if present.get(name) != value})
