"""Installed Jupyter kernels as languages. They are found by reading files: no program is started."""

import contextlib
import json
import os
import re
import shutil
import string
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages.language import BUILT_IN, Language, Machine, canonical
from kernelexec.system import native

_NAME = re.compile(r"[a-z0-9._-]+")
OWN_MODULE = "kernelexec.jupyter"
_LARGEST_SPEC = 2**20
_MOST_LINKS = 40
# Jupyter runs a spec that names one of these on its own interpreter.
_BARE_PYTHONS = ("python", "python3", f"python3.{sys.version_info.minor}")
_IN_A_RUNTIME = ("bin", "lib", "lib64", "pyvenv.cfg")
_SIGNS_OF_A_PROJECT = (".git", ".hg", "pyproject.toml", "package.json", "DESCRIPTION", "Project.toml", "Gemfile")
_IN_EVERY_SANDBOX = re.compile(
    r"((/usr(/local)?)?/(s?bin|lib|lib32|lib64|libexec|share)|/etc/alternatives|/nix/store)/"
)


@dataclass(frozen=True)
class Spec:
    name: str
    folder: Path
    language: str
    program: str
    arguments: list[str]


def names(machine: Machine) -> list[str]:
    return [spec.name for spec in _usable(machine)]


def find(machine: Machine, name: str) -> Language | None:
    """Finds a kernelspec by its name, or else by a language that just one of them has."""
    folder = _folders(machine).get(name)
    spec = _read(machine, name, folder) if folder else speaker_of(_readable(machine), name)
    return run_by(machine, spec) if spec else None


def program_of(machine: Machine, name: str) -> str:
    """Returns the program that the named kernelspec starts, or an empty string if there is no such spec."""
    return next((spec.program for spec in _readable(machine) if spec.name == name.lower()), "")


def run_by(machine: Machine, spec: Spec) -> Language:
    if machine.restricts_modules:
        raise UnsupportedLanguageError(
            f"The Jupyter kernel {spec.name!r} is unavailable, because allowed_modules cannot be enforced in it."
        )
    is_ipykernel = not {"ipykernel", "ipykernel_launcher"}.isdisjoint(spec.arguments)
    # A sandbox has another home and PATH, so the worker is told what was found here.
    worker = f"kernelspec:{json.dumps([str(spec.folder), spec.program])}"
    return Language(spec.name, worker, holds=lambda value: is_ipykernel)


def runtime_paths(machine: Machine) -> list[str]:
    paths: list[Path] = []
    for spec in _usable(machine):
        # A link may lead anywhere, and a kernel.json does not make the rest of that place public.
        if spec.folder.resolve().parent.name == "kernels" and not _is_personal(machine, spec.folder):
            paths.append(spec.folder)
        if spec.program != machine.python:
            paths += (path for link in _links(Path(spec.program)) for path in _runtime_of(machine, link))
    own = _environment_data(machine)
    needed = (str(path) for path in paths if not path.is_relative_to(own))
    return [path for path in dict.fromkeys(needed) if not _IN_EVERY_SANDBOX.match(f"{path}/")]


def _usable(machine: Machine) -> list[Spec]:
    return [] if machine.restricts_modules else list(_readable(machine))


def _readable(machine: Machine) -> Iterator[Spec]:
    for name, folder in sorted(_folders(machine).items()):
        with contextlib.suppress(UnsupportedLanguageError):
            yield _read(machine, name, folder)


def speaker_of(installed: Iterable[Spec], language: str) -> Spec | None:
    # The name of a built-in language would not lead back to the kernelspec.
    reachable = (spec for spec in installed if canonical(spec.name) not in BUILT_IN)
    specs = [spec for spec in reachable if language and spec.language == language]
    if len(specs) > 1:
        choices = ", ".join(spec.name for spec in specs)
        raise UnsupportedLanguageError(f"Several Jupyter kernels run {language!r}. Name one of them: {choices}.")
    if specs:
        return specs[0]
    if language == "r":
        raise UnsupportedLanguageError(
            "R needs a working IRkernel: install Debian's r-cran-irkernel, or in R run "
            "install.packages('IRkernel'); IRkernel::installspec()"
        )
    return None


def _folders(machine: Machine) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for data in _data_folders(machine):
        with contextlib.suppress(OSError):
            for folder in sorted((data / "kernels").iterdir()):
                if _NAME.fullmatch(folder.name.lower()) and os.path.isfile(folder / "kernel.json"):
                    found.setdefault(folder.name.lower(), folder)
    return found


def _data_folders(machine: Machine) -> list[Path]:
    """Returns Jupyter's search path. jupyter_core's own would be for this process's environment and interpreter."""
    env = machine.env
    default = native.jupyter_folder(_home(machine), env)
    user, own = env.get("JUPYTER_DATA_DIR") or default, _environment_data(machine)
    prefix = own.parent.parent
    is_virtual = os.path.exists(prefix / "pyvenv.cfg") or env.get("CONDA_PREFIX") == str(prefix)
    preference = env.get("JUPYTER_PREFER_ENV_PATH", str(is_virtual)).lower()
    middle = (user, own) if preference in ("no", "n", "false", "off", "0", "0.0") else (own, user)
    folders = (
        *env.get("JUPYTER_PATH", "").split(os.pathsep),
        *middle,
        "/usr/local/share/jupyter",
        "/usr/share/jupyter",
    )
    return [Path(os.path.abspath(folder)) for folder in folders if folder]


def _environment_data(machine: Machine) -> Path:
    return Path(machine.python).parent.parent / "share" / "jupyter"


def _home(machine: Machine) -> Path:
    return Path(machine.env.get("HOME") or os.path.expanduser("~"))


def _read(machine: Machine, name: str, folder: Path) -> Spec:
    path = folder / "kernel.json"

    def unusable(reason: str) -> UnsupportedLanguageError:
        return UnsupportedLanguageError(f"The Jupyter kernel {name!r} in {path} cannot be used: {reason}.")

    try:
        if path.stat().st_size > _LARGEST_SPEC:
            raise unusable("the file is larger than 1 MB")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise unusable(f"the file cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise unusable(f"the file is not valid JSON ({error})") from None
    argv = content.get("argv") if isinstance(content, dict) else None
    if not (isinstance(argv, list) and argv and all(isinstance(each, str) for each in argv)):
        raise unusable('"argv" must be a list of strings')
    env = content.get("env", {})
    if not (isinstance(env, dict) and all(isinstance(each, str) for each in env.values())):
        raise unusable('"env" must map names to strings')
    if machine.is_tainted(path):
        raise unusable("it is in a folder that sandboxed cells can write to")
    if OWN_MODULE in argv:
        raise unusable("it is kernelexec's own kernel, so ask for 'python'")
    search_path = string.Template(env.get("PATH", "$PATH")).safe_substitute({"PATH": os.defpath, **machine.env})
    program = _locate(machine, argv[0].replace("{resource_dir}", str(folder)), search_path)
    if program is None:
        raise unusable(f"its program {argv[0]!r} is not installed")
    return Spec(name, folder, str(content.get("language") or "").strip().lower(), program, argv[1:])


def _locate(machine: Machine, command: str, search_path: str) -> str | None:
    if command in _BARE_PYTHONS:
        return machine.python
    command = os.path.expanduser(command.replace("{prefix}", str(Path(machine.python).parent.parent)))
    # A relative path would mean a file in the workspace.
    folders = [folder for folder in search_path.split(os.pathsep) if os.path.isabs(folder)]
    found = shutil.which(command, path=os.pathsep.join([*folders, os.path.dirname(machine.python)]))
    return os.path.normpath(found) if found and os.path.isabs(found) else None


def _links(program: Path) -> Iterator[Path]:
    """Yields each step from a program's name to its file, as from a virtual environment to its interpreter."""
    yield program.resolve()
    for _ in range(_MOST_LINKS):
        if not program.is_symlink():
            break
        yield program
        program = Path(os.path.normpath(program.parent / program.readlink()))
    yield program


def _runtime_of(machine: Machine, program: Path) -> list[Path]:
    """Returns the programs and libraries that were installed with `program`; or, among someone's own files, it
    alone.
    """
    prefix = program.parent.parent
    if program.parent.name != "bin" or _is_personal(machine, prefix):
        return [program]
    real = prefix.resolve()
    places = {real / name for name in _IN_A_RUNTIME}
    parts = (prefix / name for name in _IN_A_RUNTIME)
    return [part for part in parts if os.path.exists(part) and part.resolve() in places] or [program]


def _is_personal(machine: Machine, folder: Path) -> bool:
    """Tells whether a folder is a home or a project, or holds the home."""
    real = folder.resolve()
    homes = (_home(machine), Path(os.path.expanduser("~")))
    return any(home.resolve().is_relative_to(real) for home in homes) or any(
        os.path.exists(real / sign) for sign in _SIGNS_OF_A_PROJECT
    )
