"""Knows which random number generators no cell has seeded, so that no two sessions draw the same numbers from them."""

from __future__ import annotations

import gc
import os
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from kernelexec_kernel.workers.python.compat import patching

_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_is_numpy_seeded = False
"""This is about NumPy's global generator. Each other one has its seed in it."""
_unseeded_states: deque[int] = deque(maxlen=256)
"""These are the hashes of states that were read from an unseeded generator. To put one back is not to seed."""
_torch_seeds_from_system: set[int] = set()


class Entropy(int):
    """A seed that NumPy took from the system."""

    def __reduce__(self) -> Any:
        return int, (int(self),)  # A cell's own pickles must load without this package.

    def __deepcopy__(self, memo: object) -> Entropy:
        return self


def install() -> None:
    patching.after_import("random", _watch_python)
    patching.after_import("numpy.random", _watch_numpy)
    patching.after_import("torch", _watch_torch)


def is_unseeded(generator: random.Random) -> bool:
    return generator in _unseeded


def mark_unseeded(generator: random.Random) -> None:
    _unseeded.add(generator)


def is_global_unseeded(module: str) -> bool:
    """Tells whether no cell has seeded the global generator of `random`, `numpy.random` or `torch`."""
    if module == "torch":
        return sys.modules[module].initial_seed() in _torch_seeds_from_system
    return is_unseeded(random._inst) if module == "random" else not _is_numpy_seeded


def mark_global_unseeded(module: str) -> None:
    """Notes that the present state of a module's global generator does not come from a cell's seed."""
    global _is_numpy_seeded
    if module == "torch":
        _torch_seeds_from_system.add(sys.modules[module].initial_seed())
    elif module == "random":
        mark_unseeded(random._inst)
    else:
        _is_numpy_seeded = False


def reseed_libraries() -> None:
    """Reseeds each unseeded generator of Python's, and the global ones of NumPy and PyTorch if they are unseeded."""
    salt = os.urandom(32)
    for generator in list(_unseeded):
        # From its state too, so that a generator and its copy go on drawing alike.
        random.Random.seed(generator, salt + pickle.dumps(random.Random.getstate(generator)))
        mark_unseeded(generator)
    for module in ("numpy.random", "torch"):
        if module in sys.modules and is_global_unseeded(module):
            sys.modules[module].seed()


def reseed_numpy_objects() -> None:
    """Reseeds each NumPy generator that was made with no seed, wherever it is held."""
    numpy = sys.modules.get("numpy.random")
    # Unlike a list of all objects, this search writes to no page that a branch shares with its parent.
    if not numpy or not any(type(each) is Entropy for each in gc.get_referrers(Entropy)):
        return
    salt = os.urandom(32)
    for bits in [each for each in gc.get_objects() if issubclass(type(each), numpy.BitGenerator)]:
        if type(getattr(bits._seed_seq, "entropy", None)) is Entropy and not _was_given_a_state(bits):
            reseed_bit_generator(bits, random.Random(salt + repr(bits.state).encode()).getrandbits(128))


def reseed_bit_generator(bits: Any, entropy: int) -> None:
    fresh = type(bits)(sys.modules["numpy.random"].SeedSequence(Entropy(entropy)))
    bits.__setstate__(fresh.__getstate__())  # Since NumPy 2 this has the seed too, from which `spawn` goes on.


def _was_given_a_state(bits: Any) -> bool:
    """Tells from the part of a state that drawing does not change. `jumped`, for one, overwrites a new generator's."""
    part = {"PCG64": "inc", "PCG64DXSM": "inc", "Philox": "key"}.get(type(bits).__name__)
    return bool(part) and repr(bits.state["state"][part]) != repr(type(bits)(bits._seed_seq).state["state"][part])


def _watch_python(module: Any) -> None:
    def note(generator: random.Random, *, is_seeded: bool) -> None:
        (_unseeded.discard if is_seeded else _unseeded.add)(generator)

    def note_read(state: Any, generator: random.Random) -> None:
        if is_unseeded(generator):
            _unseeded_states.append(hash(state))

    kind = module.Random
    patching.observe(kind, "seed", lambda _, it, a=None, version=2: note(it, is_seeded=a is not None))
    patching.observe(kind, "getstate", note_read)
    patching.observe(kind, "setstate", lambda _, it, state: note(it, is_seeded=hash(state) not in _unseeded_states))
    for name in ("seed", "getstate", "setstate"):
        setattr(module, name, getattr(module._inst, name))
    mark_global_unseeded("random")


def _watch_numpy(module: Any) -> None:
    draw, get_state = module.bit_generator.randbits, module.get_state

    def present_state() -> int:
        return hash(repr(get_state(legacy=False)["state"].get("key", ())[:4]))

    def note(*, is_seeded: bool) -> None:
        global _is_numpy_seeded
        _is_numpy_seeded = is_seeded

    def note_read(*_: object, **__: object) -> None:
        if not _is_numpy_seeded:
            _unseeded_states.append(present_state())

    def draw_entropy(count: int) -> int:
        # Before NumPy 2, a generator that is unpickled keeps the seed that it is made with here.
        is_unpickling = sys._getframe(1).f_globals.get("__name__") == "numpy.random._pickle"
        return int(draw(count)) if is_unpickling else Entropy(draw(count))

    module.bit_generator.randbits = draw_entropy
    _observe_function(module, "seed", lambda _, seed=None: note(is_seeded=seed is not None))
    _observe_function(module, "get_state", note_read)
    _observe_function(module, "set_state", lambda _, state: note(is_seeded=present_state() not in _unseeded_states))


def _watch_torch(torch: Any) -> None:
    mark_global_unseeded("torch")
    _observe_function(torch, "seed", _torch_seeds_from_system.add, also_in=[torch.random])


def _observe_function(module: Any, name: str, note: Any, also_in: Iterable[Any] = ()) -> None:
    patching.observe(module, name, note)
    observed = getattr(module, name)
    observed.__module__, observed.__qualname__ = module.__name__, name  # So that pickle finds it.
    for each in also_in:
        setattr(each, name, observed)
