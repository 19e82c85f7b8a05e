"""Finds the languages that this machine can run, or that an image can according to a survey made in it."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages import bash, javascript, kernelspecs, sql
from kernelexec.kernel.languages.language import PYTHON, Language, Machine, canonical


def _find_python(machine: Machine) -> Language:
    return Language(PYTHON, machine.python_worker, holds=lambda value: True, can_save=True)


# Each finder raises UnsupportedLanguageError, saying what to install, where its runtime is missing.
_FINDERS: dict[str, Callable[[Machine], Language]] = {
    PYTHON: _find_python,
    "javascript": javascript.find_javascript,
    "typescript": javascript.find_typescript,
    "bash": bash.find,
    "sql": sql.find,
}


class Languages:
    """Looks for each runtime when it is first asked about."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._found: dict[str, Language] = {}

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name not in self._found:
            found = self._find(name)
            if found is None:
                raise UnsupportedLanguageError(f"Unknown language {language!r}. Supported: {', '.join(self.names())}.")
            self._found[name] = found
        return self._found[name]

    def available(self) -> list[Language]:
        found = []
        # A kernelspec cannot take the name or alias of a built-in language.
        installed = [name for name in self._kernelspec_names() if canonical(name) not in _FINDERS]
        for name in (*_FINDERS, *installed):
            with contextlib.suppress(UnsupportedLanguageError):
                found.append(self.get(name))
        return found

    @functools.cached_property
    def runtime_paths(self) -> dict[str, str]:
        """Returns what a sandbox has to expose for runtimes outside the system's folders, and where each really is.

        Worked out once, before any cell could put a link in the way. Starts no program.
        """
        paths = (path for module in (bash, javascript, kernelspecs) for path in module.runtime_paths(self._machine))
        return {path: os.path.realpath(path) for path in paths if not self._machine.is_tainted(path)}

    def names(self) -> list[str]:
        return [language.name for language in self.available()]

    def _find(self, name: str) -> Language | None:
        return _FINDERS[name](self._machine) if name in _FINDERS else kernelspecs.find(self._machine, name)

    def _kernelspec_names(self) -> list[str]:
        return kernelspecs.names(self._machine)


class _Finding(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class _RuntimeProgram(_Finding):
    path: str
    version: tuple[int, ...]


class _Kernelspec(_Finding):
    folder: Path
    language: str
    program: str
    arguments: list[str]


class Survey(_Finding):
    python: str
    version: tuple[int, int]
    modules: list[str]
    bash: _RuntimeProgram | None
    node: _RuntimeProgram | None
    kernelspecs: list[_Kernelspec]
    libraries: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()


class SurveyedLanguages(Languages):
    def __init__(self, machine: Machine, survey: Survey, place: str) -> None:
        super().__init__(machine)
        self._survey = survey
        self._place = place
        self._specs: dict[str, kernelspecs.Spec] = {}
        for each in survey.kernelspecs:
            spec = kernelspecs.Spec(each.folder.name.lower(), each.folder, each.language, each.program, each.arguments)
            if kernelspecs.OWN_MODULE not in spec.arguments:
                self._specs.setdefault(spec.name, spec)

    def _find(self, name: str) -> Language | None:
        if name == PYTHON:
            return super()._find(name)
        if name == "bash":
            bash.check_allowed(self._machine)
            return bash.run_by(self._require(name, "bash", self._survey.bash, (5,)))
        if name in javascript.OLDEST_NODE:
            node = self._require(name, "Node.js", self._survey.node, javascript.OLDEST_NODE[name])
            return javascript.run_by(name, node)
        if name == sql.SQL:
            if "duckdb" not in self._survey.modules:
                raise UnsupportedLanguageError(f"SQL needs DuckDB. Add it to {self._place}: pip install duckdb")
            return sql.LANGUAGE
        spec = self._specs.get(name) or kernelspecs.speaker_of(self._specs.values(), name)
        return kernelspecs.run_by(self._machine, spec) if spec else None

    def _kernelspec_names(self) -> list[str]:
        return sorted(self._specs)

    def _require(self, language: str, runtime: str, found: _RuntimeProgram | None, oldest: tuple[int, ...]) -> str:
        if found and found.version >= oldest:
            return found.path
        has = f"version {'.'.join(map(str, found.version))}" if found else "none on its PATH"
        raise UnsupportedLanguageError(
            f"{language} cells need {runtime} {'.'.join(map(str, oldest))} or later, and {self._place} has {has}. "
            "Install it there."
        )
