"""What the engine needs to know of a language."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

PYTHON = "python"
BUILT_IN = (PYTHON, "javascript", "typescript", "bash", "sql")
_ALIASES = {
    **dict.fromkeys(("py", "python3", "ipython"), PYTHON),
    **dict.fromkeys(("js", "node", "nodejs", "node.js"), "javascript"),
    "ts": "typescript",
    **dict.fromkeys(("sh", "shell"), "bash"),
    "duckdb": "sql",
}


def canonical(language: str) -> str:
    """Returns the usual name of a language that may be given by an alias, in any letter case."""
    name = language.strip().lower() if isinstance(language, str) else repr(language)
    return _ALIASES.get(name, name)


@dataclass(frozen=True)
class Machine:
    """Describes the machine on which kernels run, as far as is needed to find their runtimes."""

    python: str
    python_worker: str
    env: Mapping[str, str]
    """This is the environment in which to look for programs and kernelspecs."""
    restricts_modules: bool = False
    cells_write_in: tuple[Path, ...] = ()
    """These folders are shared with a sandbox.

    What is found there may be a cell's work, and must not decide anything.
    """

    def is_tainted(self, path: str | Path) -> bool:
        places = (Path(path), Path(path).resolve())
        return any(place.is_relative_to(folder) for place in places for folder in self.cells_write_in)


@dataclass(frozen=True)
class Language:
    name: str
    worker: str
    """This is the worker's name, with any argument."""
    family: str = ""
    """This is the language whose worker and state this one shares; by default its own name."""
    holds: Callable[[object], bool] = lambda value: False
    """This tells whether a value can be a variable in the language."""
    codec: Literal["data", "json"] = "data"
    """This is the form in which values cross."""
    can_save: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "family", self.family or self.name)


class LanguageSet(Protocol):
    """The languages that an executor can run. The first lookup may block."""

    def get(self, language: str) -> Language:
        """Returns a language by its name or an alias, or raises `UnsupportedLanguageError`."""

    def names(self) -> list[str]:
        """Returns the usual name of each language."""
