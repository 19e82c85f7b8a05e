"""Starts a template on the socket whose descriptor is the first argument, or runs one of `_COMMANDS`.

The host runs this file by its path, so any interpreter can be a kernel without having the package installed.
A cell's child process runs it under the name "import_only", which just makes the package importable.
"""

import importlib.util
import os
import sys

_COMMANDS = {
    "probe": "sandbox.probe",
    "confine": "sandbox.portable:confine",
    "front": "keeper:continue_as_front",
    "gateway": "sandbox.gateway",
    "libraries": "installed",
    "compile": "bytecode",
    "container": "container.init",
    "survey": "container.survey",
    "furnish": "container.furnish",
}


def _import_package_alone() -> None:
    # Putting the parent folder on sys.path would mix the host's site-packages into this interpreter's.
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location("kernelexec_kernel", os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "import_only" and "kernelexec_kernel" not in sys.modules:
    _import_package_alone()
elif __name__ == "__main__":
    _import_package_alone()
    if sys.argv[1] in _COMMANDS:
        module, _, function = _COMMANDS[sys.argv[1]].partition(":")
        getattr(importlib.import_module("kernelexec_kernel." + module), function or "main")(*sys.argv[2:])
    else:
        from kernelexec_kernel import template

        template.main(int(sys.argv[1]))
