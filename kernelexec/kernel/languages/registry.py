"""Which languages a machine can run."""

import contextlib
import functools
import os
from collections.abc import Callable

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
        """What a sandbox has to expose for runtimes outside the system's folders, and where each really is.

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
