from kernelexec.errors import UnsupportedLanguageError
from kernelexec.languages.language import Language, Machine


def find(machine: Machine) -> Language:
    raise UnsupportedLanguageError("sql")
