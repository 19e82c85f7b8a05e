"""Choosing an executor by name."""

import os
from collections.abc import Callable
from typing import Any

from kernelexec.errors import OptionError
from kernelexec.executors.base import BaseCodeExecutor
from kernelexec.executors.builtin import BuiltInCodeExecutor
from kernelexec.executors.local import UnsafeLocalCodeExecutor

DEFAULT = "builtin"
EXECUTORS: dict[str, Callable[..., BaseCodeExecutor]] = {
    "builtin": BuiltInCodeExecutor,
    "local": UnsafeLocalCodeExecutor,
}


def executor_from_env(**options: Any) -> BaseCodeExecutor:
    """The executor that the environment variable SANDBOX_ENV names: the built-in sandbox unless it is set."""
    given = os.environ.get("SANDBOX_ENV", "")
    name = given.strip().lower() or DEFAULT
    if name not in EXECUTORS:
        raise OptionError(f"Unknown SANDBOX_ENV {given!r}. The choices are: {', '.join(EXECUTORS)}")
    return EXECUTORS[name](**options)
