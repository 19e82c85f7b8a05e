"""Finds the machine's bash."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages.language import Language, Machine

_RECENT_ENOUGH = "((BASH_VERSINFO[0] >= 5))"


def find(machine: Machine) -> Language:
    check_allowed(machine)
    program = _locate(machine)
    if program is None or not _is_recent(program):
        raise UnsupportedLanguageError(
            "bash cells need bash 5 or later on the PATH. Install it with `apt install bash` or `brew install bash`."
        )
    return run_by(program)


def check_allowed(machine: Machine) -> None:
    if machine.restricts_modules:
        raise UnsupportedLanguageError(
            "bash is not available while allowed_modules is set, since a shell can run any program or module."
        )


def run_by(program: str) -> Language:
    return Language("bash", f"bash:{program}", holds=_holds, can_save=True)


def runtime_paths(machine: Machine) -> list[str]:
    program = _locate(machine)
    if program is None or machine.restricts_modules or Path(program).parts[1] in ("bin", "usr"):
        return []
    # Only the program and the libraries that it is linked to: its prefix could be a home folder.
    libraries = Path(program).parent.parent / "lib"
    linked = (
        path for name in ("readline", "history", "tinfo", "ncurses") for path in libraries.glob(f"lib{name}*.so*")
    )
    return [program, *map(str, linked)]


def _locate(machine: Machine) -> str | None:
    program = shutil.which("bash", path=machine.env.get("PATH", os.defpath)) or shutil.which("bash", path=os.defpath)
    return program and os.path.realpath(program)


@functools.cache
def _is_recent(program: str) -> bool:
    try:
        command = [program, "--norc", "-c", _RECENT_ENOUGH]
        return not subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def _holds(value: object) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)
