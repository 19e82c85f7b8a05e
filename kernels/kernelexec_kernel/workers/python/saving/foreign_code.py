"""Reads what identifies a code object that another version of Python has marshalled.

`marshal` itself would prepare the bytecode for this version, which can crash it.
"""

from __future__ import annotations

import io
import struct
from typing import Any, NamedTuple

_IS_REFERRED_TO = 0x80
_IS_FREE = 0x80
_SINGLETONS = {"N": None, "F": False, "T": True, ".": ...}
_NUMBERS = {"i": "<i", "g": "<d", "y": "<dd"}


class ForeignCode(NamedTuple):
    file: str
    name: str
    line: int
    flags: int
    free_variables: tuple[str, ...]
    names: tuple[str, ...]
    constants: tuple[Any, ...]


def read(marshalled: bytes, python: str) -> ForeignCode:
    """Raises `ValueError` for what it cannot read. `python` is the version that wrote it, such as "3.11"."""
    try:
        found = _ForeignReader(marshalled, tuple(map(int, python.split(".")))).value()
    except (struct.error, LookupError) as error:
        raise ValueError(f"its code from Python {python} cannot be read") from error
    assert isinstance(found, ForeignCode)
    return found


class _ForeignReader:
    def __init__(self, marshalled: bytes, python: tuple[int, ...]) -> None:
        self._read = io.BytesIO(marshalled).read
        self._python = python
        self._referred: list[Any] = []

    def value(self) -> Any:
        (tag,) = self._unpack("B")
        place = len(self._referred)
        if tag & _IS_REFERRED_TO:
            self._referred.append(None)
        value = self._of_kind(chr(tag & ~_IS_REFERRED_TO))
        if tag & _IS_REFERRED_TO:
            self._referred[place] = value
        return value

    def _of_kind(self, kind: str) -> Any:
        if kind in _SINGLETONS:
            return _SINGLETONS[kind]
        if kind in _NUMBERS:
            return complex(*self._unpack("<dd")) if kind == "y" else self._unpack(_NUMBERS[kind])[0]
        if kind == "c":
            return self._code()
        if kind == ":":
            return slice(*self._values(3))
        (size,) = self._unpack("B" if kind in "zZ)" else "<i")
        if kind in "zZaAtu":
            return self._read(size).decode(errors="surrogatepass")
        if kind in "()>":
            return frozenset(self._values(size)) if kind == ">" else self._values(size)
        if kind == "l":
            number = sum(digit << 15 * place for place, digit in enumerate(self._unpack(f"<{abs(size)}H")))
            return -number if size < 0 else number
        return {"s": self._read, "r": self._referred.__getitem__}[kind](size)  # type: ignore[operator]

    def _code(self) -> ForeignCode:
        if self._python < (3, 11):
            flags = self._unpack("<6i")[-1]
            _, constants, names, _, free, _, file, name = self._values(8)
        else:
            flags = self._unpack("<5i")[-1]
            _, constants, names, variables, kinds, file, name, _ = self._values(8)
            free = tuple(variable for variable, kind in zip(variables, kinds) if kind & _IS_FREE)
        (line,) = self._unpack("<i")
        self._values(1 if self._python < (3, 11) else 2)  # The tables of lines and of exceptions.
        return ForeignCode(file, name, line, flags, free, names, constants)

    def _values(self, count: int) -> tuple[Any, ...]:
        return tuple(self.value() for _ in range(count))

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._read(struct.calcsize(layout)))
