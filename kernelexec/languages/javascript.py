from kernelexec.errors import UnsupportedLanguageError
from kernelexec.languages.language import Language, Machine


def find_javascript(machine: Machine) -> Language:
    raise UnsupportedLanguageError("bash")


find_typescript = find_javascript


def runtime_paths(machine: Machine) -> list[str]:
    return []
