"""How a value is taken apart into a `Node`, and the closed list of builders that put one together again."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

MAX_DEPTH = 200
NoneType = type(None)
Function = TypeVar("Function", bound=Callable[..., Any])


class LocatedError(Exception):
    """An error at a place in a value. Each container that it leaves puts its own step in front of `where`."""

    where = ""

    def __str__(self) -> str:
        where = self.where if len(self.where) < 300 else self.where[:300] + "..."
        return super().__str__() + (f" (at {where})" if where else "")


class EncodeError(LocatedError):
    """A value cannot be sent."""


class DecodeError(LocatedError):
    """A file does not hold a value that can be loaded."""


class ShapeError(EncodeError):
    """A value has a cycle or is past a limit, so only a pickle of the whole can carry it."""


class Unsupported(Exception):
    """A reducer has no data-only form for a value."""


class Options(NamedTuple):
    allow_pickle: bool
    # For digests: equal values must give equal nodes, and nothing is built from them.
    canonical: bool = False


class Node:
    """A builder's name and its arguments. `where` names the node in error messages."""

    def __init__(self, kind: str, *args: object, where: str = "") -> None:
        self.kind, self.args, self.where = kind, args, where


class Raw:
    """Memory that is written with no copy, piece by piece, and read back as one NumPy array of bytes."""

    def __init__(self, pieces: Any) -> None:
        self.pieces = pieces


class Part:
    """What one builder makes for another that names its type. It is no value on its own."""


class Builder(NamedTuple):
    build: Callable[..., Any]
    types: tuple[Any, ...]
    rest: Any
    opaque: bool


BUILDERS: dict[str, Builder] = {}
# Imported on first use, so that builtins never pay for them.
LIBRARIES = {"numpy": ".arrays", "pandas": ".frames", "pyarrow": ".tables"}


def builder(kind: str, *types: Any, rest: Any = (), opaque: bool = False) -> Callable[[Function], Function]:
    """Registers a builder for arguments of `types`, followed by any number of type `rest`.

    An `opaque` builder only stores what its arguments contain. Any other may hash or print it, which takes
    exponential time on shared parts, so the file can hold no references there.
    """

    def register(build: Function) -> Function:
        BUILDERS[kind] = Builder(build, types, rest, opaque)
        return build

    return register


def find_builder(kind: str) -> Builder:
    library = kind.partition(".")[0]
    if kind not in BUILDERS and library in LIBRARIES:
        import_module(LIBRARIES[library], __package__)
    require(kind in BUILDERS, f"unknown kind of value {kind!r}")
    return BUILDERS[kind]


@cache
def _library_module(cls: type) -> Any:
    roots = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return import_module(next((LIBRARIES[root] for root in roots if root in LIBRARIES), ".standard"), __package__)


def reduce(value: object, options: Options) -> object:
    """Gives a node or a plain builtin that stands for `value`, or raises `Unsupported`."""
    cls: Any = type(value)
    try:
        return _library_module(cls).reduce(value, options)
    except (Unsupported, RecursionError, MemoryError):
        raise
    except Exception as error:
        raise Unsupported(str(error)) from error


def require(condition: object, message: str) -> None:
    if not condition:
        raise DecodeError(message)


def check_hashes(keys: Sequence[object]) -> None:
    """Refuses keys chosen to collide, which take quadratic time to put in a table."""
    if len(keys) > 256 and len(set(map(hash, keys))) < len(keys):
        cost = sum(count * count for count in Counter(map(hash, keys)).values())
        require(cost <= 256 * len(keys), "too many keys have the same hash")


def step(key: object) -> str:
    # Printing other keys can fail or take long.
    plain = isinstance(key, (str, float)) or (isinstance(key, int) and key.bit_length() < 256)
    return f"[{key!r:.80}]" if plain else f"[<{type(key).__name__}>]"


def refusal(value: object, reason: object) -> EncodeError:
    cls = type(value)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    return EncodeError(f"cannot send a value of type {name}: {reason}")


@cache
def _pickler_class() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            # cloudpickle would quietly send a copy of the text in its place.
            if isinstance(value, io.TextIOWrapper):
                raise TypeError("an open file cannot be pickled")
            return super().reducer_override(value)

    return Pickler


class Pickles:
    """Pickles with one memo, so that a class or an object that many of them hold is written once."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._pickler: Any = None

    def dumps(self, value: object) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        try:
            self._pickler = self._pickler or _pickler_class()(self._buffer, protocol=5)
            self._pickler.dump(value)
        except Exception as error:
            raise refusal(value, error) from error
        return self._buffer.getvalue()
