"""PyTorch."""

from __future__ import annotations

from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Calls, Forks, Generators, Library
from kernelexec_kernel.workers.python.saving import rebuild, standard_settings

_seeds_from_system: set[int] = set()


def _watch_seeds(torch: Any) -> None:
    _mark_unseeded(torch)
    patching.observe_function(torch, "seed", _seeds_from_system.add)
    torch.random.seed = torch.seed


def _mark_unseeded(torch: Any) -> None:
    _seeds_from_system.add(torch.initial_seed())


def _reseed_others(torch: Any, variables: list[Any], seeded_too: bool) -> None:
    for value in variables:
        if type(value) is torch.Generator and (seeded_too or value.initial_seed() == torch.Generator().initial_seed()):
            value.seed()


def _state(torch: Any) -> object:
    return torch.default_generator.get_state().tolist()


def _has_started_cuda(torch: Any) -> bool:
    return hasattr(torch, "cuda") and bool(torch.cuda.is_initialized())


def _settings(torch: Any) -> Calls:
    is_strict, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    calls: Calls = [
        partial(rebuild.call, "torch", "set_default_dtype", torch.get_default_dtype()),
        partial(rebuild.call, "torch", "set_grad_enabled", torch.is_grad_enabled()),
        partial(rebuild.call, "torch", "set_printoptions", **vars(torch._tensor_str.PRINT_OPTS)),
    ]
    if is_strict:  # The call is slow, since it imports the compiler.
        calls.append(partial(rebuild.call, "torch", "use_deterministic_algorithms", True, warn_only=only_warns))
    return calls


LIBRARY = Library(
    patches={"torch": [_watch_seeds]},
    settings={
        "<PyTorch settings>": ("torch", _settings),
        "<PyTorch random state>": ("torch", standard_settings.global_generator("get_rng_state", "set_rng_state")),
    },
    saved_setters={r"torch\.(?:\w+\.)?(?:\w*seed|set_rng_state|set_printoptions|use_deterministic_algorithms)"},
    generators={
        "torch": Generators(lambda it: it.initial_seed() in _seeds_from_system, _mark_unseeded, _reseed_others, _state)
    },
    # Its values may be on a device, or behind threads, that a child does not have.
    forks={"torch": Forks(is_unfit=_has_started_cuda, is_saved_in="the worker")},
)
