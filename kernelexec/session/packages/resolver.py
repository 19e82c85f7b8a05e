"""Chooses the wheels that a kernel lacks with resolvelib, and fetches them with the host's pip."""

import asyncio
import contextlib
import email
import os
import platform
import signal
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import resolvelib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import BaseModel, Field

from kernelexec.background import offload
from kernelexec.errors import PackageError
from kernelexec.requirements import MAX_PACKAGES, check_requirement, is_wheel

_MOST_METADATA_BYTES = 10 * 2**20
_MOST_ROUNDS = 10 * MAX_PACKAGES

_Key = tuple[str, str]
"""This is a package's name and one of its extras, which is empty for the package itself."""


@dataclass(frozen=True, eq=False)
class Wheel:
    path: Path
    name: str
    version: str
    requires: list[str]


class NoSuchWheel(PackageError):
    """pip found no wheel that meets a requirement."""


async def download(requirements: Collection[str], python_version: str, parent: Path) -> list[Wheel]:
    """Returns one wheel for each requirement, in a new folder under `parent`. pip checks that a local one fits."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    # Left to follow dependencies, pip builds any that a wheel names by URL, in spite of --only-binary.
    arguments = ["download", "--only-binary=:all:", "--no-deps", "--no-input", "--disable-pip-version-check", "--quiet"]
    if python_version != platform.python_version():
        arguments.append(f"--python-version={python_version}")
    pip = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "pip", *arguments, f"--dest={folder}", "--", *requirements),
        cwd=folder,
        env=os.environ | {"TMPDIR": str(parent)},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = await pip.communicate()
    finally:
        if pip.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pip.pid, signal.SIGKILL)
            await pip.wait()
    if pip.returncode:
        said = output.decode(errors="replace").strip()[-2000:]
        kind = NoSuchWheel if "No matching distribution" in said else PackageError
        raise kind(f"Wheels for {', '.join(requirements)} could not be fetched. pip said:\n{said}")
    return await offload(lambda: [_read(path) for path in folder.glob("*.whl")])


def _read(path: Path) -> Wheel:
    try:
        with zipfile.ZipFile(path) as archive:
            (entry,) = (
                name for name in archive.namelist() if name.endswith(".dist-info/METADATA") and name.count("/") == 1
            )
            with archive.open(entry) as file:
                metadata = email.message_from_string(file.read(_MOST_METADATA_BYTES).decode(errors="replace"))
    except (zipfile.BadZipFile, ValueError, OSError) as error:
        raise PackageError(f"{path.name} is not a valid wheel: {error}") from error
    name, version, *_ = path.name.split("-")
    return Wheel(path, name, version, metadata.get_all("Requires-Dist", []))


class _Installed(BaseModel):
    version: Annotated[str, Field(max_length=200)]
    requires: list[str]
    is_fixed: bool
    """This is true if the kernel has loaded the package from the interpreter, and would again after a restart."""


class _Inventory(BaseModel):
    python: Annotated[str, Field(pattern=r"^\d{1,3}\.\d{1,3}\.\d{1,3}$")]
    installed: dict[str, _Installed]


@dataclass(frozen=True)
class _Need:
    key: _Key
    versions: SpecifierSet

    def __str__(self) -> str:
        return f"{self.key[0]}{self.versions}"


@dataclass(frozen=True)
class _Candidate:
    key: _Key
    version: str
    requires: tuple[str, ...]
    wheel: Wheel | None
    """This is None for a package that the kernel already has."""


class _NotFetched(Exception):
    """The search needs a release that pip has not been asked for yet."""

    def __init__(self, requirement: str) -> None:
        self.requirement = requirement


async def resolve(requirements: list[str], inventory: str, folder: Path) -> list[Wheel]:
    """Returns the wheels to unpack. `inventory` is the kernel's account of what it has, in JSON."""
    try:
        return await _resolve(requirements, _Inventory.model_validate_json(inventory), folder)
    except ValueError as error:
        raise PackageError(f"A package's metadata cannot be used: {str(error)[:1000]}") from error
    except resolvelib.ResolutionTooDeep:
        raise PackageError("No versions that fit together were found in time. Pin some of them.") from None


async def _resolve(requirements: list[str], inventory: _Inventory, folder: Path) -> list[Wheel]:
    provider = _Provider(inventory)
    needs = [need for each in requirements if not is_wheel(each) for need in _split(Requirement(each))]
    if paths := list(filter(is_wheel, requirements)):
        needs += map(provider.pin, await download(paths, inventory.python, folder))
    resolver: Any = resolvelib.Resolver(provider, resolvelib.BaseReporter())
    # resolvelib cannot wait for a download, so the search stops for each one and starts again.
    while True:
        try:
            chosen = (await offload(resolver.resolve, needs, _MOST_ROUNDS)).mapping
            return [release.wheel for (_, extra), release in chosen.items() if release.wheel and not extra]
        except resolvelib.ResolutionImpossible as error:
            raise PackageError(provider.explain(error.causes)) from None
        except _NotFetched as lacking:
            if batch := provider.lacking(needs):  # One run of pip for each level of dependencies, as a rule.
                with contextlib.suppress(PackageError):
                    provider.add(await download(batch, inventory.python, folder))
                    continue
            try:
                provider.add(await download([lacking.requirement], inventory.python, folder))
            except NoSuchWheel as error:
                provider.refusals[lacking.requirement] = str(error)


def _split(requirement: Requirement) -> list[_Need]:
    name = str(canonicalize_name(requirement.name))
    return [_Need((name, extra), requirement.specifier) for extra in ("", *sorted(requirement.extras))]


class _Provider(resolvelib.AbstractProvider[_Need, _Candidate, _Key]):
    def __init__(self, inventory: _Inventory) -> None:
        self.refusals: dict[str, str] = {}
        """This has what pip said of each requirement for which it found no wheel."""
        self._python = inventory.python
        self._installed = {str(canonicalize_name(name)): each for name, each in inventory.installed.items()}
        self._fetched: defaultdict[str, list[Wheel]] = defaultdict(list)
        self._batched: set[str] = set()

    def add(self, found: Sequence[Wheel]) -> None:
        for wheel in found:
            releases = self._fetched[canonicalize_name(wheel.name)]
            releases[:] = sorted([*releases, wheel], key=lambda each: Version(each.version), reverse=True)
        if sum(map(len, self._fetched.values())) > MAX_PACKAGES:
            raise PackageError(f"The requirements need more than {MAX_PACKAGES} wheels, which is the limit")

    def pin(self, wheel: Wheel) -> _Need:
        """Takes a local wheel, which replaces a release that is installed but not loaded, even of the same version."""
        name = str(canonicalize_name(wheel.name))
        if name in self._installed and not self._installed[name].is_fixed:
            del self._installed[name]
        self.add([wheel])
        return _Need((name, ""), SpecifierSet(f"=={wheel.version}"))

    def lacking(self, needs: Sequence[_Need]) -> list[str]:
        """Returns the requirements that the first choices lead to, for packages that pip was never asked about."""
        pending, seen, batch = list(needs), set(), []
        for need in pending:
            if need.key not in seen:
                seen.add(need.key)
                try:
                    if release := next(self._releases(need.key, need.versions), None):
                        pending += self.get_dependencies(release)
                except _NotFetched as lacking:
                    if need.key[0] not in self._batched and not self._fetched[need.key[0]]:
                        self._batched.add(need.key[0])
                        batch.append(lacking.requirement)
        return batch

    def explain(self, causes: Collection[Any]) -> str:
        wants = (f"{parent.key[0] if parent else 'The request'} needs {need}" for need, parent in causes)
        text = "; ".join(dict.fromkeys(wants))
        for name in dict.fromkeys(need.key[0] for need, _ in causes):
            if name in self._installed and self._installed[name].is_fixed:
                return (
                    f"{text}, but the kernel has already imported {name} {self._installed[name].version}. "
                    "For another version, give the executor an interpreter that has it, with python=."
                )
            for requirement, refusal in self.refusals.items():
                if Requirement(requirement).name == name and sum(need.key[0] == name for need, _ in causes) == 1:
                    return f"{text}. {refusal}"
        return f"No versions fit together: {text}."

    def identify(self, requirement_or_candidate: _Need | _Candidate) -> _Key:
        return requirement_or_candidate.key

    def get_preference(self, identifier: _Key, *_: Any, **__: Any) -> _Key:
        return identifier

    def find_matches(
        self,
        identifier: _Key,
        requirements: Mapping[_Key, Iterator[_Need]],
        incompatibilities: Mapping[_Key, Iterator[_Candidate]],
    ) -> Callable[[], Iterator[_Candidate]]:
        versions = SpecifierSet(",".join(str(need.versions) for need in requirements[identifier]))
        ruled_out = {release.version for release in incompatibilities[identifier]}
        return lambda: (each for each in self._releases(identifier, versions) if each.version not in ruled_out)

    def is_satisfied_by(self, requirement: _Need, candidate: _Candidate) -> bool:
        return requirement.versions.contains(candidate.version, prereleases=True)

    def get_dependencies(self, candidate: _Candidate) -> list[_Need]:
        name, extra = candidate.key
        needs = [_Need((name, ""), SpecifierSet(f"=={candidate.version}"))] if extra else []
        if not (candidate.wheel or extra):
            return needs  # Its dependencies were installed with it.
        minor = self._python.rpartition(".")[0]
        environment = {"extra": extra, "python_full_version": self._python, "python_version": minor}
        for each in map(Requirement, candidate.requires):
            if each.marker.evaluate(environment) if each.marker else not extra:
                if each.url:
                    raise PackageError(f"{name} depends on {each.name} by URL, and only named wheels are fetched")
                needs += _split(each)
        return needs

    def _releases(self, key: _Key, versions: SpecifierSet) -> Iterator[_Candidate]:
        """Yields what is installed, then what has been fetched, and then asks for one more."""
        name = key[0]
        if installed := self._installed.get(name):
            if versions.contains(installed.version, prereleases=True):
                yield _Candidate(key, installed.version, tuple(installed.requires), None)
            if installed.is_fixed:
                return
        for wheel in self._fetched[name]:
            if versions.contains(wheel.version, prereleases=True):
                yield _Candidate(key, wheel.version, tuple(wheel.requires), wheel)
        others = versions & ",".join(f"!={wheel.version}" for wheel in self._fetched[name])
        if (requirement := check_requirement(f"{name}{others}")) not in self.refusals:
            raise _NotFetched(requirement)
