"""The languages of a place that the host cannot look into, such as an image, from a survey that was run there."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages import bash, javascript, kernelspecs, sql
from kernelexec.kernel.languages.language import PYTHON, Language, Machine
from kernelexec.kernel.languages.registry import Languages


class _Finding(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class _Program(_Finding):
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
    bash: _Program | None
    node: _Program | None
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

    def _require(self, language: str, runtime: str, found: _Program | None, oldest: tuple[int, ...]) -> str:
        if found and found.version >= oldest:
            return found.path
        has = f"version {'.'.join(map(str, found.version))}" if found else "none on its PATH"
        raise UnsupportedLanguageError(
            f"{language} cells need {runtime} {'.'.join(map(str, oldest))} or later, and {self._place} has {has}. "
            "Install it there."
        )
