"""The flags that subcommands share, and the executor that they describe."""

import argparse
import os
from pathlib import Path
from typing import Any

from kernelexec.executors import BaseCodeExecutor, UnsafeLocalCodeExecutor
from kernelexec.options import Options


def add_to(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    """Adds the flags. Each has the engine's default, unless the subcommand gives its own."""
    group = parser.add_argument_group("kernel options")

    def add(name: str, text: str, **details: Any) -> None:
        default = defaults.get(name, Options.model_fields[name].default)
        shown = "" if default is None else " (default: %(default)s)"
        group.add_argument(f"--{name.replace('_', '-')}", default=default, help=text + shown, **details)

    add("timeout", "time limit for each cell", metavar="SECONDS", type=float)
    add("working_directory", "where the code runs", metavar="DIR", type=_directory)
    add("env", "set an environment variable; may be repeated", metavar="NAME=VALUE", type=_assignment, action="append")
    add("python", "the interpreter that runs the code", metavar="PATH", type=os.path.expanduser)
    add("kernel", "use this installed Jupyter kernel", metavar="NAME")
    add("max_output", "characters of output kept for each cell", metavar="N", type=int)


def open_executor(arguments: argparse.Namespace) -> BaseCodeExecutor:
    return UnsafeLocalCodeExecutor(
        working_directory=arguments.working_directory,
        timeout=arguments.timeout,
        env=dict(arguments.env or ()),
        python=arguments.python,
        kernel=arguments.kernel,
        max_output=arguments.max_output,
    )


def _directory(text: str) -> Path:
    path = os.path.expanduser(text)
    if not os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text!r} is not a directory")
    return Path(path)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} should have the form NAME=VALUE")
    return name, value
