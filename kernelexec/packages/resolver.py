"""Chooses the wheels that a kernel lacks. pip cannot: it neither sees the kernel nor can be kept from building."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import BaseModel, Field

from kernelexec.errors import PackageError
from kernelexec.packages import wheels
from kernelexec.packages.names import MAX_PACKAGES, check_requirement
from kernelexec.packages.wheels import Wheel

_MOST_ROUNDS = 50


class _Installed(BaseModel):
    version: Annotated[str, Field(max_length=200)]
    requires: list[str]
    is_fixed: bool
    """The kernel has loaded it from the interpreter, and would again after a restart."""


class _Inventory(BaseModel):
    python: Annotated[str, Field(pattern=r"^\d{1,3}\.\d{1,3}\.\d{1,3}$")]
    installed: dict[str, _Installed]


async def resolve(requirements: list[str], inventory: str, folder: Path) -> list[Wheel]:
    """`inventory` is the kernel's account of what it has, in JSON."""
    try:
        return await _Resolver(_Inventory.model_validate_json(inventory), folder).run(requirements)
    except ValueError as error:
        raise PackageError(f"A package's metadata cannot be used: {str(error)[:1000]}") from error


class _Resolver:
    def __init__(self, inventory: _Inventory, folder: Path) -> None:
        self._python = inventory.python
        self._installed = {str(canonicalize_name(name)): each for name, each in inventory.installed.items()}
        self._folder = folder
        self._fetched: dict[str, Wheel] = {}
        self._ruled_out: defaultdict[str, SpecifierSet] = defaultdict(SpecifierSet)
        self._conflict = ""

    async def run(self, requirements: list[str]) -> list[Wheel]:
        for _ in range(_MOST_ROUNDS):
            wanted = self._survey(requirements)
            if len(wanted) > MAX_PACKAGES:
                raise PackageError(f"The requirements need more than {MAX_PACKAGES} packages, which is the limit")
            missing = [name for name, versions in wanted.items() if not self._has(name, versions)]
            if not missing:
                return [wheel for name, wheel in self._fetched.items() if name in wanted]
            asked = [check_requirement(f"{name}{wanted[name]}") for name in missing]
            try:
                found = await wheels.download(asked, self._python, self._folder)
            except PackageError as error:
                raise PackageError(f"{self._conflict}\n{error}".strip()) from None
            self._fetched |= {canonicalize_name(wheel.name): wheel for wheel in found}
        raise PackageError(f"No versions that fit together were found in {_MOST_ROUNDS} rounds. {self._conflict}")

    def _has(self, name: str, versions: SpecifierSet) -> bool:
        present = self._fetched.get(name) or self._installed.get(name)
        return present is not None and versions.contains(present.version, prereleases=True)

    def _survey(self, requirements: list[str]) -> dict[str, SpecifierSet]:
        """The versions wanted of each package, as far as the wheels at hand tell."""
        wanted: dict[str, SpecifierSet] = {}
        seen: set[tuple[str, str]] = set()
        pending = [(Requirement(each), "") for each in requirements]
        while pending:
            requirement, parent = pending.pop(0)
            name: str = canonicalize_name(requirement.name)
            if requirement.url:
                raise PackageError(f"{parent} depends on {name} by URL, and only named wheels are fetched")
            installed = self._installed.get(name)
            if installed and installed.is_fixed and not self._has(name, requirement.specifier):
                self._rule_out(parent, f"{name}{requirement.specifier}", f"{name} {installed.version}")
                return self._survey(requirements)
            wanted[name] = wanted.get(name, self._ruled_out[name]) & requirement.specifier
            if self._has(name, wanted[name]):
                for extra in ("", *requirement.extras):
                    if (name, extra) not in seen:
                        seen.add((name, extra))
                        pending += [(each, name) for each in self._dependencies(name, extra)]
        return wanted

    def _rule_out(self, parent: str, needed: str, loaded: str) -> None:
        """An older release of `parent` may be content with what the kernel has loaded."""
        conflict = (
            f"{parent or 'The request'} needs {needed}, but the kernel has already imported {loaded}. "
            "For another version, give the executor an interpreter that has it, with python=."
        )
        if parent not in self._fetched:
            raise PackageError(conflict)
        self._conflict = self._conflict or conflict
        self._ruled_out[parent] &= f"!={self._fetched[parent].version}"

    def _dependencies(self, name: str, extra: str) -> list[Requirement]:
        if name not in self._fetched and not extra:
            return []  # They came with it.
        declared = map(Requirement, (self._fetched.get(name) or self._installed[name]).requires)
        environment = {
            "extra": extra,
            "python_full_version": self._python,
            "python_version": self._python.rpartition(".")[0],
        }
        return [each for each in declared if (each.marker.evaluate(environment) if each.marker else not extra)]
