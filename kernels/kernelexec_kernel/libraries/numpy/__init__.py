"""NumPy."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from kernelexec_kernel.libraries.numpy import randomness, saving
from kernelexec_kernel.workers.python import summaries
from kernelexec_kernel.workers.python.fingerprints import SAMPLES, Fingerprint
from kernelexec_kernel.workers.python.introspection import base_among, package_of, type_key
from kernelexec_kernel.workers.python.library import Array, Calls, Forks, Library
from kernelexec_kernel.workers.python.saving import standard_settings
from kernelexec_kernel.workers.python.tracing import comparing
from kernelexec_kernel.workers.python.tracing.reach import Reach


def _outline(value: Any, most: int) -> Array:
    base = sys.modules["numpy"].ndarray
    return Array(base.shape.__get__(value), dtype_name(base.dtype.__get__(value)))


def dtype_name(dtype: Any) -> str:
    return str(dtype.name) if package_of(type(dtype)) in ("numpy", "pandas") else summaries.type_name(dtype)


def _fingerprint(fingerprint: Fingerprint, value: Any) -> object:
    base = sys.modules["numpy"].ndarray
    if (owner := base.base.__get__(value)) is not None:
        fingerprint.note_owner(owner)
    return digest(fingerprint, base.view(value, base), whole=True)


def digest(fingerprint: Fingerprint, values: Any, whole: bool) -> object:
    """Fingerprints a plain array: all of it if `whole` is set and it fits, and otherwise a sample."""
    fits = values.size <= fingerprint.items_left if values.dtype.hasobject else values.nbytes <= fingerprint.bytes_left
    part = values if (whole and fits) or values.size <= SAMPLES else fingerprint.sample(values.flat)
    if values.dtype.kind in "OT":
        fingerprint.items_left -= part.size
        items = part.ravel().tolist()
        content = fingerprint.each(items) if values.dtype.kind == "O" else hash(tuple(map(str, items)))
    else:
        fingerprint.bytes_left -= part.nbytes
        content = zlib.crc32(part.tobytes())
    return values.shape, values.dtype.str, content


def owner_of(value: Any) -> Any:
    """Returns the array that a view was cut from, or else the array itself."""
    base = sys.modules["numpy"].ndarray
    while base_among(owner := base.base.__get__(value), [base]):
        value = owner
    return value


def _contents(reach: Reach, value: Any) -> Iterable[object]:
    base, owner = sys.modules["numpy"].ndarray, owner_of(value)
    reach.objects.add(id(owner))
    items = base.view(value, base).flat[:SAMPLES].tolist() if base.dtype.__get__(value).kind == "O" else []
    memory = base.base.__get__(owner)
    return [*items, memory if isinstance(memory, (bytearray, memoryview)) else None]


def unlike(old: Any, new: Any) -> Any:
    """Returns a mask of the places at which two arrays of one shape and type differ."""
    numpy = sys.modules["numpy"]
    if old.dtype.kind in "fc":
        return ~numpy.isclose(old, new, rtol=comparing.TOLERANCE, atol=0, equal_nan=True)
    if old.dtype.kind != "O":
        return (old != new) & ((old == old) | (new == new))
    flat = [any(comparing.differences(*pair, "")) for pair in zip(old.flat, new.flat)]
    return numpy.array(flat, bool).reshape(old.shape)


def _compare(old: Any, new: Any, where: str) -> Iterator[str]:
    old, new = map(sys.modules["numpy"].asarray, (old, new))
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        yield comparing.differ(f"`{where}`", *(f"{each.dtype} of shape {each.shape}" for each in (old, new)))
    elif (mask := unlike(old, new)).any():
        count = f"`{where}` differs in {mask.sum():,} of {old.size:,} values"
        yield comparing.differ(f"{count}. The first", old.flat[mask.argmax()], new.flat[mask.argmax()])


def _weigh(value: Any) -> int:
    """Weighs what an array keeps in memory, which for a view is all that it was cut from."""
    numpy, value = sys.modules["numpy"], owner_of(value)
    return 0 if base_among(value, [numpy.memmap]) else int(numpy.ndarray.nbytes.__get__(value))


def _settings(numpy: Any) -> Calls:
    return [partial(numpy.set_printoptions, **numpy.get_printoptions()), partial(numpy.seterr, **numpy.geterr())]


LIBRARY = Library(
    patches={"numpy.random": [randomness.watch]},
    scalars={"numpy": ("number", "bool_", "datetime64")},
    outlines={"numpy.ndarray": _outline},
    fingerprints={
        "numpy.ndarray": _fingerprint,
        "numpy.generic": lambda _, it: sys.modules["numpy"].generic.tobytes(it),
    },
    mutators={"numpy.ndarray": lambda method, _: method in ("sort", "fill", "put", "partition")},
    contents={
        "numpy.ndarray": _contents,
        **dict.fromkeys(
            ("numpy.generic", "numpy.dtype", "numpy.ufunc", "numpy._ArrayFunctionDispatcher"), Reach.nothing
        ),
    },
    comparers={"numpy.ndarray": _compare},
    reducers={**saving.REDUCERS, type_key(randomness.Entropy): lambda _, it: (randomness.Entropy, (int(it),))},
    weights={"numpy.ndarray": _weigh},
    singletons={"numpy.random.mtrand": ("_rand",)},
    settings={
        "<NumPy settings>": ("numpy", _settings),
        "<NumPy random state>": (
            "numpy.random",
            standard_settings.global_generator("get_state", "set_state", legacy=False),
        ),
    },
    saved_setters={r"numpy\.(?:set_printoptions|seterr|random\.(?:seed|set_state))"},
    generators={"numpy.random": randomness.GENERATORS},
    forks={"numpy.random": Forks(free_locks=randomness.free_lock)},
)
