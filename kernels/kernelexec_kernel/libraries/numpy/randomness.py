"""Knows which of NumPy's generators no cell has seeded, and reseeds them."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import secrets
import sys
from typing import Any

from kernelexec_kernel.workers.python.compat import patching, random_state
from kernelexec_kernel.workers.python.library import Generators

_is_seeded = False
"""This is about NumPy's global generator. Each other one has its seed in it."""


class Entropy(int):
    """A seed that NumPy took from the system."""

    def __reduce__(self) -> Any:
        return int, (int(self),)  # A cell's own pickles must load without this package.

    def __deepcopy__(self, memo: object) -> Entropy:
        return self


def watch(module: Any) -> None:
    draw, get_state = module.bit_generator.randbits, module.get_state

    def present_state() -> int:
        return hash(repr(get_state(legacy=False)["state"].get("key", ())[:4]))

    def note_read(*_: object, **__: object) -> None:
        if not _is_seeded:
            random_state.unseeded_states.append(present_state())

    def draw_entropy(count: int) -> int:
        # Before NumPy 2, a generator that is unpickled keeps the seed that it is made with here.
        is_unpickling = sys._getframe(1).f_globals.get("__name__") == "numpy.random._pickle"
        return int(draw(count)) if is_unpickling else Entropy(draw(count))

    module.bit_generator.randbits = draw_entropy
    patching.observe_function(module, "seed", lambda _, seed=None: _note(is_seeded=seed is not None))
    patching.observe_function(module, "get_state", note_read)
    patching.observe_function(
        module, "set_state", lambda _, state: _note(is_seeded=present_state() not in random_state.unseeded_states)
    )


def _note(*, is_seeded: bool) -> None:
    global _is_seeded
    _is_seeded = is_seeded


def _reseed_others(module: Any, variables: list[Any], seeded_too: bool) -> None:
    _reseed_unseeded(module)
    for value in variables if seeded_too else ():
        if type(value) is module.RandomState:
            value.seed()
        elif type(value) is module.Generator:
            _reseed(value.bit_generator, secrets.randbits(128))


def _reseed_unseeded(module: Any) -> None:
    """Reseeds each NumPy generator that was made with no seed, wherever it is held."""
    # Unlike a list of all objects, this search writes to no page that a branch shares with its parent.
    if not any(type(each) is Entropy for each in gc.get_referrers(Entropy)):
        return
    salt = os.urandom(32)
    for bits in [each for each in gc.get_objects() if issubclass(type(each), module.BitGenerator)]:
        if type(getattr(bits._seed_seq, "entropy", None)) is Entropy and not _was_given_a_state(bits):
            _reseed(bits, random.Random(salt + repr(bits.state).encode()).getrandbits(128))


def _reseed(bits: Any, entropy: int) -> None:
    fresh = type(bits)(sys.modules["numpy.random"].SeedSequence(Entropy(entropy)))
    bits.__setstate__(fresh.__getstate__())  # Since NumPy 2 this has the seed too, from which `spawn` goes on.


def _was_given_a_state(bits: Any) -> bool:
    """Tells from the part of a state that drawing does not change. `jumped`, for one, overwrites a new generator's."""
    part = {"PCG64": "inc", "PCG64DXSM": "inc", "Philox": "key"}.get(type(bits).__name__)
    return bool(part) and repr(bits.state["state"][part]) != repr(type(bits)(bits._seed_seq).state["state"][part])


def free_lock(module: Any) -> None:
    """Frees the lock on the global generator, which every save takes. Python does the same for its own modules."""
    with contextlib.suppress(AttributeError):
        module.mtrand._rand._bit_generator.lock._at_fork_reinit()


def _state(module: Any) -> object:
    state = module.mtrand._rand.get_state(legacy=False)
    inner = state["state"]
    return (inner["key"].tobytes(), inner["pos"]) if "pos" in inner else repr(inner), state["has_gauss"]


GENERATORS = Generators(lambda _: not _is_seeded, lambda _: _note(is_seeded=False), _reseed_others, _state)
