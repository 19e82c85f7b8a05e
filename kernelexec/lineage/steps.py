"""A step is one thing that has happened to a session: a cell has run, or a value or a file has come from outside."""

from typing import Literal

from pydantic import Field

from kernelexec.kernel.languages import PYTHON
from kernelexec.models.base import Model
from kernelexec.state.chunks import Content

Resource = str
"""This is something that steps read and write: one of the kinds below, and a name."""
VARIABLE, FILE, FOLDER, TABLE, GENERATOR, SETTINGS, LANGUAGE = (
    f"{kind}:" for kind in ("variable", "file", "folder", "table", "generator", "settings", "language")
)
Labels = list[str] | None
"""These are some of a table's columns or a dict's keys. None is all of the value."""
Stamp = tuple[int, int]
"""This is a file's size and the time at which it was written, which forks and restores keep."""
AFTER_ALL = 2**31
"""This is the `ended_at` of a cell that failed although each of its statements ran."""


def name_of(resource: Resource) -> str:
    return resource.partition(":")[2]


def is_in_workspace(resource: Resource) -> bool:
    return resource.startswith(FILE) and not resource.startswith(f"{FILE}/")


def is_temporary(resource: Resource) -> bool:
    return resource.startswith(f"{FILE}/tmp/")


class Derivation(Model):
    """What one of a cell's statements has surely used, and made of it."""

    recipe: int = 0
    """This is a hash of its text."""
    kind: Literal["import", "constant", "setting", "other"] = "other"
    sources: dict[Resource, Labels] = Field(default_factory=dict)
    targets: dict[Resource, Labels] = Field(default_factory=dict)
    """Here a label begins with `+` if it is new, and with `=` if it has new values."""
    binds: list[Resource] = Field(default_factory=list)
    """These targets keep nothing of their earlier values, unless they are sources too."""


class Step(Model):
    kind: Literal["cell", "value", "file"] = "cell"
    cell: int
    """This is the cell's number, or else that of the latest cell."""
    language: str = PYTHON
    family: str = PYTHON
    code: str = ""

    reads: list[Resource] = Field(default_factory=list)
    binds: list[Resource] = Field(default_factory=list)
    changes: list[Resource] = Field(default_factory=list)
    """These keep something of their earlier content."""
    deletes: list[Resource] = Field(default_factory=list)
    shares: list[tuple[Resource, Resource, bool]] = Field(default_factory=list)
    """These pairs hold the same mutable object. The flag says that the second is meant as it was before the step."""
    derivations: list[Derivation] = Field(default_factory=list)
    stamps: dict[Resource, Stamp] = Field(default_factory=dict)
    patterns: list[str] = Field(default_factory=list)
    listed: list[str] = Field(default_factory=list)
    """The cell would also have read a further file that is in one of these folders, or matches one of `patterns`."""
    is_untraced: bool = False
    """If true, it may have read and written anything."""
    has_varying_settings: bool = False

    ending: Literal["ok", "failed", "stopped"] = "ok"
    ended_at: int | None = None
    """If a statement raised, and it is known which, this many came before it. See `AFTER_ALL`."""
    timeout: float | None = None
    env: list[str] = Field(default_factory=list)
    """These are the names of the call's own environment variables. Their values may be secret, and are not kept."""
    has_charts: bool = False
    chance: list[str] = Field(default_factory=list)
    """These may give it another result next time."""
    effects: list[str] = Field(default_factory=list)
    """Each says what it did outside the session, as in "called send()"."""
    answers: dict[str, list[Content] | None] = Field(default_factory=dict)
    """This has what each of the host's tools returned, if all of that was kept."""
    content: Content | None = None
    """This is the host's value, if it was kept."""

    @property
    def writes(self) -> set[Resource]:
        return {*self.binds, *self.changes, *self.deletes}

    def constants(self) -> dict[Resource, tuple[int, ...]]:
        """Returns what it writes that depends on nothing but the text of some statements, with their recipes."""
        found: dict[Resource, tuple[int, ...]] = {}
        for each in self.derivations:
            for target in each.targets:
                found[target] = (each.recipe,) if each.kind in ("import", "constant") else ()
        if not self.has_varying_settings:
            recipes = tuple(each.recipe for each in self.derivations if each.kind == "setting")
            found |= {each: recipes for each in self.changes if each.startswith(SETTINGS)}
        return {resource: recipes for resource, recipes in found.items() if recipes}
