"""Knows which random number generators no cell has seeded, so that no two sessions draw the same numbers from them."""

from __future__ import annotations

import os
import pickle
import random
import weakref
from collections import deque
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Generators

_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
unseeded_states: deque[int] = deque(maxlen=256)
"""These are the hashes of states that were read from an unseeded generator. To put one back is not to seed."""


def install() -> None:
    patching.after_import("random", _watch_python)


def is_unseeded(generator: random.Random) -> bool:
    return generator in _unseeded


def mark_unseeded(generator: random.Random) -> None:
    _unseeded.add(generator)


def generators() -> dict[str, Generators]:
    """Returns those of Python's `random` and of the libraries, by module."""
    return {"random": _OWN, **library.known.generators}


def reseed_libraries(*, seeded_too: bool = False) -> None:
    """Reseeds each unseeded generator of Python's, and the libraries' global ones if they are unseeded."""
    salt = os.urandom(32)
    for generator in list(_unseeded):
        # From its state too, so that a generator and its copy go on drawing alike.
        random.Random.seed(generator, salt + pickle.dumps(random.Random.getstate(generator)))
        mark_unseeded(generator)
    for module, each in library.in_use(generators()):
        if seeded_too or (module is not random and each.is_unseeded(module)):
            module.seed()


def reseed(shell: Any, request: Message) -> Message:
    """Gives a fork random numbers of its own: where no cell seeded them, or with `seeded_too` also where one did."""
    reseed_libraries(seeded_too=request["seeded_too"])
    for module, each in library.in_use(generators()):
        each.reseed_others(module, list(shell.user_ns.values()), request["seeded_too"])
    return {}


def _reseed_variables(module: Any, variables: list[Any], seeded_too: bool) -> None:
    for value in variables if seeded_too else ():
        if type(value) is random.Random:
            value.seed()


_OWN = Generators(
    lambda it: is_unseeded(it._inst),
    lambda it: mark_unseeded(it._inst),
    _reseed_variables,
    lambda it: (it.Random.__base__.getstate(it._inst), it._inst.gauss_next),  # Past the patch below.
)


def _watch_python(module: Any) -> None:
    def note(generator: random.Random, *, is_seeded: bool) -> None:
        (_unseeded.discard if is_seeded else _unseeded.add)(generator)

    def note_read(state: Any, generator: random.Random) -> None:
        if is_unseeded(generator):
            unseeded_states.append(hash(state))

    kind = module.Random
    patching.observe(kind, "seed", lambda _, it, a=None, version=2: note(it, is_seeded=a is not None))
    patching.observe(kind, "getstate", note_read)
    patching.observe(kind, "setstate", lambda _, it, state: note(it, is_seeded=hash(state) not in unseeded_states))
    for name in ("seed", "getstate", "setstate"):
        setattr(module, name, getattr(module._inst, name))
    mark_unseeded(module._inst)
