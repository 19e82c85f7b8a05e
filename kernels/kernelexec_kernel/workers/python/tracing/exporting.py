"""What a script needs from the sandbox: the host's values as plain pickles, and the versions of its packages."""

from __future__ import annotations

import contextlib
import re
import sys
from importlib import metadata
from typing import Any

from kernelexec_kernel import installed, values
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library

_IMPORT = re.compile(r"(?:^|[;:])\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)


def to_pickle(shell: Any, request: Message) -> Message:
    """Writes the values in `sources` as one list."""
    import cloudpickle

    loaded = []
    for path in request["sources"]:
        with open(path, "rb") as file:
            loaded.append(values.load(file, allow_pickle=True))
    with open(request["path"], "wb") as file:
        cloudpickle.dump(loaded if request["as_list"] else loaded[0], file, protocol=5)
    kinds = {type(each).__module__.partition(".")[0] for each in loaded}
    return {"names": sorted(kinds - {"builtins", "__main__"})}


def requirements(shell: Any, request: Message) -> Message:
    """Pins the packages that some code imports, and those that they load for it."""
    code = request["code"]
    modules = set(request["modules"])
    for single, several in _IMPORT.findall(code):
        modules.update(re.split(r"\W", each.strip())[0] for each in (single or several).split(","))
    for module in list(modules):
        modules.update(each for pattern, each in library.known.needs.get(module, ()) if re.search(pattern, code))
    return {"names": sorted({pin for module in modules - {""} for pin in _pins(module)}, key=str.lower)}


def _pins(module: str) -> list[str]:
    if module in getattr(sys, "stdlib_module_names", ()) or not installed.is_installed(module):
        return []
    with contextlib.suppress(metadata.PackageNotFoundError):
        found = metadata.distribution(installed.PACKAGE_NAMES.get(module, module))
        return [f"{found.metadata['Name']}=={found.version}"]
    start = re.compile(rf"^{module}[/.]", re.MULTILINE)
    owners = (each for each in metadata.distributions() if start.search(each.read_text("RECORD") or ""))
    return [f"{each.metadata['Name']}=={each.version}" for each in owners]


HANDLERS = {"to_pickle": to_pickle, "requirements": requirements}
