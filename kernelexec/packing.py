"""A variable's value as bytes, for its way between processes that are not its kernel."""

import functools
import io
import keyword
import unicodedata
from typing import Any, BinaryIO

from kernelexec.errors import VariableError
from kernelexec_kernel import values


def check_name(name: str) -> str:
    """Returns a variable's name as Python would normalise it, or raises `VariableError`."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise VariableError(f"{name!r} is not a valid variable name")
    return unicodedata.normalize("NFKC", name)


def pack_for_kernel(name: str, value: object) -> bytes:
    """Encodes a value for a kernel. What has no data-only form goes as a pickle, which only that kernel opens."""
    return _pack(value, f"The value of {name!r} cannot be sent", allow_pickle=True)


def unpack_for_kernel(content: bytes) -> object:
    """Decodes a value for `set_variable` or a seed. A pickle is passed on unopened.

    Plain data is opened, since languages other than Python need it in forms of their own.
    """
    try:
        return values.load(io.BytesIO(content))
    except values.DecodeError:
        return _Sealed(content)


def pack_data(name: str, value: object) -> bytes:
    """Encodes a value that was read from a session, as data only."""
    return _pack(value, f"The value of {name!r} cannot be read", allow_pickle=False)


def unpack_data(name: str, file: BinaryIO) -> object:
    try:
        return values.load(file, allow_pickle=False)
    except values.DecodeError as error:
        raise VariableError(f"The value of {name!r} cannot be read: {error}") from error


class _Sealed:
    """An unopened pickle. It is pickled as a call that opens it, so nothing but a kernel may unpickle it."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(values.load, allow_pickle=True), (io.BytesIO(self._content),)


def _pack(value: object, failure: str, *, allow_pickle: bool) -> bytes:
    file = io.BytesIO()
    try:
        values.dump(value, file, allow_pickle=allow_pickle)
    except values.EncodeError as error:
        raise VariableError(f"{failure}: {error}") from error
    return file.getvalue()
