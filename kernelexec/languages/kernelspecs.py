from kernelexec.languages.language import Language, Machine


def names(machine: Machine) -> list[str]:
    return []


def find(machine: Machine, name: str) -> Language | None:
    return None


def runtime_paths(machine: Machine) -> list[str]:
    return []
