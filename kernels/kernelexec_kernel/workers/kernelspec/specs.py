"""From the worker's argument to the kernelspec that it stands for."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager


class StartError(Exception):
    """Why a kernel could not be started."""


def load(argument: str, exposed: Sequence[str]) -> KernelSpec:
    """`exposed` is what a sandbox shows of the host. It has the specs from the host's home and JUPYTER_PATH."""
    if not argument:
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    if argument.startswith("["):
        folder, program = json.loads(argument)
        spec = _read(folder)
        spec.argv[0] = program
        return spec
    manager = KernelSpecManager()
    folders = manager.find_kernel_specs()
    for path in exposed:
        if os.path.basename(os.path.dirname(path)) == "kernels" and os.path.isfile(os.path.join(path, "kernel.json")):
            folders[os.path.basename(path).lower()] = path
    if argument.lower() not in folders:
        installed = ", ".join(sorted(folders)) or "none"
        raise StartError(f"No Jupyter kernel is named {argument!r}. Installed: {installed}.")
    folder = folders[argument.lower()]
    # With no spec of its own, an installed ipykernel is listed by a folder that has only its logos.
    return _read(folder) if os.path.exists(os.path.join(folder, "kernel.json")) else manager.get_kernel_spec(argument)


def _read(folder: str) -> KernelSpec:
    path = os.path.join(folder, "kernel.json")
    try:
        with open(path, "rb") as file:  # As bytes, so that JSON's own reader deals with a byte order mark.
            return KernelSpec(resource_dir=folder, **json.load(file))
    except Exception as error:
        raise StartError(f"The kernelspec {path} could not be read: {error}") from error
