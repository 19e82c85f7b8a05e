"""Choosing an executor by name."""

import os
from collections.abc import Callable
from typing import Any

from kernelexec.errors import OptionError
from kernelexec.executors.base import BaseCodeExecutor
from kernelexec.executors.builtin import BuiltInCodeExecutor
from kernelexec.executors.container import ContainerCodeExecutor
from kernelexec.executors.local import UnsafeLocalCodeExecutor

DEFAULT = "builtin"
DEFAULT_IMAGE = "python:3.12-slim"


def _in_containers(container_image: str | None = None, **options: Any) -> ContainerCodeExecutor:
    if container_image is None:
        container_image = os.environ.get("KERNELEXEC_IMAGE", "").strip() or DEFAULT_IMAGE
    return ContainerCodeExecutor(container_image, **options)


EXECUTORS: dict[str, Callable[..., BaseCodeExecutor]] = {
    "builtin": BuiltInCodeExecutor,
    "docker": _in_containers,
    "local": UnsafeLocalCodeExecutor,
}


def executor_from_env(**options: Any) -> BaseCodeExecutor:
    """The executor that the environment variable SANDBOX_ENV names: the built-in sandbox unless it is set."""
    given = os.environ.get("SANDBOX_ENV", "")
    name = given.strip().lower() or DEFAULT
    if name not in EXECUTORS:
        raise OptionError(f"Unknown SANDBOX_ENV {given!r}. The choices are: {', '.join(EXECUTORS)}")
    return EXECUTORS[name](**options)
