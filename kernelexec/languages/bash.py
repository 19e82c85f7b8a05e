from kernelexec.errors import UnsupportedLanguageError
from kernelexec.languages.language import Language, Machine


def find(machine: Machine) -> Language:
    raise UnsupportedLanguageError("bash")


def runtime_paths(machine: Machine) -> list[str]:
    return []
