"""The languages that cells can be written in."""

from kernelexec.errors import UnsupportedLanguageError

PYTHON = "python"

_ALIASES = {"py": PYTHON, "python3": PYTHON, "ipython": PYTHON}


def canonical(language: str) -> str:
    """The usual name of a language that may be given by an alias, in any letter case."""
    name = language.strip().lower() if isinstance(language, str) else repr(language)
    return _ALIASES.get(name, name)


def supported() -> list[str]:
    return [PYTHON]


def resolve(language: str) -> str:
    name = canonical(language)
    if name not in supported():
        raise UnsupportedLanguageError(f"Unknown language {language!r}. Supported: {', '.join(supported())}.")
    return name
