"""JavaScript and TypeScript, which share one worker on the machine's Node."""

import functools
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages.language import Language, Machine

OLDEST_NODE = {"javascript": (20,), "typescript": (22, 13)}

_LARGEST_EXACT_INTEGER = 2**53 - 1
_MAX_DEPTH = 200
_PROBE_SECONDS = 20
_INSTALL = "Install it with nvm, conda (`conda install nodejs`) or your system's package manager, and put it on PATH."
# Where asdf, mise, nodenv and Volta keep the real programs, from the parent of the folder of shims.
_BEHIND_SHIMS = ("installs/nodejs", "installs/node", "versions", "tools/image/node")


def find_javascript(machine: Machine) -> Language:
    return _find(machine, "JavaScript")


def find_typescript(machine: Machine) -> Language:
    return _find(machine, "TypeScript")


def runtime_paths(machine: Machine) -> list[str]:
    """Returns Node and its libraries, but not the folder around them, which may be a home or a project."""
    found = _which_node(machine)
    if found is None:
        return []
    program = found.resolve()
    if found.parent.name == "shims" or program.name == "volta-shim":
        paths = [found.parent.parent / folder for folder in _BEHIND_SHIMS]
    elif program.is_relative_to("/usr"):
        paths = []
    else:
        prefix = program.parent.parent
        paths = [program]
        if any(prefix.glob("lib/libnode.so*")):
            paths += [prefix / "lib", prefix / "ssl/openssl.cnf", prefix / "ssl/cert.pem"]
    return [str(path) for path in paths if path.exists()]


def _find(machine: Machine, title: str) -> Language:
    oldest = OLDEST_NODE[title.lower()]
    needs = f"{title} needs Node.js {'.'.join(map(str, oldest))} or later"
    found = _which_node(machine)
    if found is None:
        raise UnsupportedLanguageError(f"{needs}, and there is no `node` on PATH. {_INSTALL}")
    try:
        version, program = _probe(found, found.stat().st_mtime_ns, frozenset(machine.env.items()))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnsupportedLanguageError(f"{needs}, and {found} does not work: {error}. {_INSTALL}") from error
    if tuple(map(int, version.split("."))) < oldest:
        raise UnsupportedLanguageError(f"{needs}, and {found} is version {version}. {_INSTALL}")
    return run_by(title.lower(), program)


def run_by(name: str, program: str) -> Language:
    return Language(name, f"javascript:{program}", family="javascript", holds=_is_json, codec="json", can_save=True)


def _which_node(machine: Machine) -> Path | None:
    """Finds Node on the PATH. The host runs it, so one that a cell could have written does not count."""
    candidates = (shutil.which("node", path=folder) for folder in os.get_exec_path(machine.env))
    paths = (Path(found).absolute() for found in candidates if found)
    return next((path for path in paths if not machine.is_tainted(path)), None)


@functools.lru_cache(maxsize=16)
def _probe(node: Path, _modified: int, env: frozenset[tuple[str, str]]) -> tuple[str, str]:
    """Returns the version, and the real program behind any link or shim."""
    # This runs outside the sandbox. NODE_OPTIONS, or a shim's settings in the current folder, could name a cell's file.
    done = subprocess.run(
        [node, "-p", "process.version + ' ' + process.execPath"],
        env={name: value for name, value in env if name != "NODE_OPTIONS"},
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PROBE_SECONDS,
        check=False,
    )
    answer = re.search(r"^v(\d+\.\d+\.\d+)\S*(?: (.+))?$", done.stdout, re.MULTILINE)
    if done.returncode or not answer:
        raise OSError(done.stderr.strip()[:500] or "it did not give its version")
    return answer[1], answer[2] or str(node.resolve())


def _is_json(value: object, depth: int = 0) -> bool:
    """Tells whether a value would survive JSON unchanged, which NaN and an integer that a double rounds would not."""
    if value is None or isinstance(value, str):
        return True
    if isinstance(value, int):
        return abs(value) <= _LARGEST_EXACT_INTEGER
    if isinstance(value, float):
        return math.isfinite(value)
    if depth >= _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item, depth + 1) for key, item in value.items())
    return isinstance(value, (list, tuple)) and all(_is_json(item, depth + 1) for item in value)
