"""Each module here defines a `TARGET`: one decoder, and what must hold for any input to it."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], bool]
    """Raises if a property is broken. Otherwise it tells whether the decoder accepted the input."""
    seeds: Callable[[], list[bytes]]
    """Inputs that the decoder accepts."""
    mutate: Callable[[bytes, Random], bytes | None] | None = None
    """None from it leaves the change to libFuzzer, which knows only bytes."""


def load(name: str) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{name}").TARGET
    return target
