"""What the engine needs to know of a language."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

PYTHON = "python"


@dataclass(frozen=True)
class Machine:
    """Where a provisioner's kernels run, as far as finding their runtimes goes."""

    python: str
    python_worker: str
    env: Mapping[str, str]
    """The environment in which to look for programs and kernelspecs."""
    restricts_modules: bool = False


@dataclass(frozen=True)
class Language:
    name: str
    worker: str
    """The worker's name, with any argument."""
    family: str = ""
    """The language whose worker and state this one shares; by default its own name."""
    holds: Callable[[object], bool] = lambda value: False
    """Whether a value can be a variable in it."""
    codec: Literal["data", "json"] = "data"
    """The form in which values cross."""
    can_save: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "family", self.family or self.name)
