"""Reducers for the values that pickle refuses, copies at twice their size, or brings back changed.

Those here are for the standard library. `EXACT` has reducers by `type_key`, and those in `INHERITED` serve
subclasses too. A reducer returns what `__reduce__` would, or `NotImplemented` to leave the value to pickle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from kernelexec_kernel.workers.python.saving import statefile


class Saver(Protocol):
    """The part of the pickler that a reducer may use."""

    file: statefile.StateWriter
    seen: dict[Any, Any]
    """Reducers keep here what they have met so far in this file."""

    def note(self, difference: str) -> None:
        """Records a way in which the variable that is being pickled will come back changed."""


Reducer = Callable[[Saver, Any], Any]


Reducers = dict[str, Reducer]
