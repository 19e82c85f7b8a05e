"""What the Python worker reports of a cell for its lineage. `kernelexec_kernel.workers.python.tracing` makes it."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field

from kernelexec.kernel.messages import Checked

_MOST = 20_000
_Name = Annotated[str, Field(max_length=200)]
_Names = Annotated[tuple[_Name, ...], Field(max_length=_MOST, fail_fast=True)]
_Paths = Annotated[tuple[Annotated[str, Field(max_length=4096)], ...], Field(max_length=5000, fail_fast=True)]
_Labels = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=1000, fail_fast=True)] | None
_ByName = Annotated[dict[_Name, _Labels], Field(max_length=_MOST)]


class Statement(Checked):
    """What one statement has surely used and made. A target's label begins with `+` if it is new, and else with `=`."""

    recipe: int = 0
    kind: Literal["import", "constant", "setting", "other"] = "other"
    sources: _ByName
    targets: _ByName
    binds: _Names = ()
    files: _Paths = ()


class Trace(Checked):
    """Paths start from the workspace, or are absolute if they are outside it."""

    reads: _Names = ()
    bound: _Names = ()
    changed: _Names = ()
    deleted: _Names = ()
    shares: Annotated[tuple[tuple[_Name, _Name, bool], ...], Field(max_length=100_000, fail_fast=True)] = ()
    statements: Annotated[tuple[Statement, ...], Field(max_length=300, fail_fast=True)] = ()
    ended_at: Annotated[int, Field(ge=0)] | None = None

    opened: _Paths = ()
    """Python has read these."""
    written: _Paths = ()
    replaced: _Paths = ()
    named: _Paths = ()
    """These strings may be files, folders or patterns that native code or a command has used."""
    listed: _Paths = ()
    patterns: _Paths = ()
    """Python has looked for files by these."""
    may_open_any: bool = False

    generators: _Names = ()
    settings: Annotated[tuple[Literal["libraries", "charts", "display"], ...], Field(max_length=3)] = ()
    has_varying_settings: bool = False
    chance: Annotated[tuple[_Name, ...], Field(max_length=5)] = ()
    has_connected: bool = False
    names_a_host: bool = False

    def with_paths(self, rename: Callable[[str], str]) -> Self:
        def renamed(part: Checked, *fields: str) -> dict[str, tuple[str, ...]]:
            return {name: tuple(map(rename, getattr(part, name))) for name in fields}

        statements = tuple(it.model_copy(update=renamed(it, "files")) if it.files else it for it in self.statements)
        paths = renamed(self, "opened", "written", "replaced", "named", "listed", "patterns")
        return self.model_copy(update={**paths, "statements": statements})
