"""Which languages a machine can run."""

import contextlib
import functools
from collections.abc import Callable

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.languages import bash, javascript, kernelspecs, sql
from kernelexec.languages.language import PYTHON, Language, Machine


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
_ALIASES = {
    **dict.fromkeys(("py", "python3", "ipython"), PYTHON),
    **dict.fromkeys(("js", "node", "nodejs", "node.js"), "javascript"),
    "ts": "typescript",
    **dict.fromkeys(("sh", "shell"), "bash"),
    "duckdb": "sql",
}


def canonical(language: str) -> str:
    """The usual name of a language that may be given by an alias, in any letter case."""
    name = language.strip().lower() if isinstance(language, str) else repr(language)
    return _ALIASES.get(name, name)


class Languages:
    """Looks for each runtime when it is first asked about."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._found: dict[str, Language] = {}

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name not in self._found:
            found = _FINDERS[name](self._machine) if name in _FINDERS else kernelspecs.find(self._machine, name)
            if found is None:
                raise UnsupportedLanguageError(f"Unknown language {language!r}. Supported: {', '.join(self.names())}.")
            self._found[name] = found
        return self._found[name]

    def available(self) -> list[Language]:
        found = []
        # A kernelspec cannot take the name or alias of a built-in language.
        installed = [name for name in kernelspecs.names(self._machine) if canonical(name) not in _FINDERS]
        for name in (*_FINDERS, *installed):
            with contextlib.suppress(UnsupportedLanguageError):
                found.append(self.get(name))
        return found

    @functools.cached_property
    def runtime_paths(self) -> list[str]:
        """What a sandbox has to expose, read-only, for runtimes outside the system's folders. Starts no program."""
        return [path for module in (bash, javascript, kernelspecs) for path in module.runtime_paths(self._machine)]

    def names(self) -> list[str]:
        return [language.name for language in self.available()]
