"""Puts a session's added packages on PATH and PYTHONPATH, so that any language's child processes find them."""

from __future__ import annotations

import os
import sys
from collections.abc import MutableMapping

from kernelexec_kernel.wire import Message

_CHILD_SITE = os.path.join(os.path.dirname(__file__), "python", "compat", "child_site")


def library_of(prefix: str) -> str:
    """Returns where the modules are in a folder that is laid out as a virtual environment."""
    return os.path.join(prefix, "lib", "python{}.{}".format(*sys.version_info), "site-packages")


def extend(settings: Message, env: MutableMapping[str, str] = os.environ) -> None:
    """Adds the executor's packages, and ahead of them the session's own."""
    if "KERNELEXEC_SHARED_MEMORY" in settings["env"]:
        _prepend(env, "PYTHONPATH", _CHILD_SITE)
    if settings.get("shared_packages"):
        add_prefix(settings["shared_packages"], env)
    if "sandbox" in settings or os.path.isdir(library_of(settings["packages"])):
        add_prefix(settings["packages"], env)


def add_prefix(prefix: str, env: MutableMapping[str, str] = os.environ) -> None:
    _prepend(env, "PYTHONPATH", library_of(prefix))
    _prepend(env, "PATH", os.path.join(prefix, "bin"))


def _prepend(env: MutableMapping[str, str], variable: str, folder: str) -> None:
    folders = list(filter(None, env.get(variable, "").split(os.pathsep)))
    if folder not in folders:
        env[variable] = os.pathsep.join([folder, *folders])
