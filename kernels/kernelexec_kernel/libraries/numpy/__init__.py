"""NumPy."""

from __future__ import annotations

import sys
import zlib
from functools import partial
from typing import Any

from kernelexec_kernel.libraries.numpy import randomness, saving
from kernelexec_kernel.workers.python import summaries
from kernelexec_kernel.workers.python.fingerprints import SAMPLES, Fingerprint
from kernelexec_kernel.workers.python.introspection import base_among, package_of, type_key
from kernelexec_kernel.workers.python.library import Array, Calls, Forks, Library
from kernelexec_kernel.workers.python.saving import standard_settings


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


def _weigh(value: Any) -> int:
    """Weighs what an array keeps in memory, which for a view is all that it was cut from."""
    numpy = sys.modules["numpy"]
    while base_among(owner := numpy.ndarray.base.__get__(value), [numpy.ndarray]):
        value = owner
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
