"""Prints what an image has, as one line of JSON. An interpreter that is too old can still run this."""

import glob
import importlib.util
import json
import os
import shutil
import subprocess
import sys

_MODULES = ("ipykernel", "cloudpickle", "pandas", "pyarrow", "matplotlib", "duckdb")


def main() -> None:
    found = {
        "python": sys.executable,
        "version": sys.version_info[:2],
        "modules": [name for name in _MODULES if importlib.util.find_spec(name)],
        "bash": _program("bash", "-c", "echo ${BASH_VERSION%%[!0-9.]*}"),
        "node": _program("node", "-p", "parseInt(process.versions.node) + '.' + process.version.split('.')[1]"),
        "kernelspecs": _kernelspecs(),
    }
    if sys.version_info >= (3, 9):  # noqa: UP036
        from kernelexec_kernel import installed

        found.update(installed.survey())
    print(json.dumps(found))


def _program(name: str, *asking_version: str) -> object:
    path = shutil.which(name)
    if path is None:
        return None
    try:
        version = subprocess.check_output([path, *asking_version], stdin=subprocess.DEVNULL, timeout=20)
        return {"path": path, "version": [int(part) for part in version.split(b".")]}
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _kernelspecs() -> object:
    shared = (os.path.join(prefix, "share", "jupyter") for prefix in (sys.prefix, "/usr/local", "/usr"))
    specs = []
    for data in filter(os.path.isabs, [*os.environ.get("JUPYTER_PATH", "").split(os.pathsep), *shared]):
        for path in sorted(glob.glob(os.path.join(glob.escape(data), "kernels", "*", "kernel.json"))):
            try:
                specs.append(_kernelspec(path))
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                continue
    return list(filter(None, specs))


def _kernelspec(path: str) -> object:
    with open(path, "rb") as file:
        spec = json.load(file)
    folder, (command, *arguments) = os.path.dirname(path), spec["argv"]
    command = command.replace("{resource_dir}", folder).replace("{prefix}", sys.prefix)
    program = sys.executable if command in ("python", "python3") else shutil.which(command)
    language = str(spec.get("language") or "").strip().lower()
    return program and {"folder": folder, "language": language, "program": program, "arguments": arguments}
