"""The flags that subcommands share, and the executor that they describe."""

import argparse
import os
from pathlib import Path
from typing import Any

from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.executors import DEFAULT_IMAGE, EXECUTORS, ON_THIS_MACHINE
from kernelexec.errors import OptionError
from kernelexec.kernel.launchers import Mount
from kernelexec.kernel.launchers.sandbox_options import SandboxOptions
from kernelexec.options import Options

_COMMON = ("working_directory", "timeout", "python", "kernel", "max_output", "max_memory")
_SANDBOX_ONLY = {
    "network": "--network",
    "mounts": "--mount",
    "isolation": "--isolation",
    "allowed_modules": "--allow-module",
    "packages": "--package",
}


def add_to(parser: argparse.ArgumentParser, *, with_ray: bool = False, **defaults: Any) -> None:
    """Adds the flags. Each has the engine's default, unless the subcommand gives its own.

    `with_ray` is for a subcommand that does not count on its cells seeing this machine's folders.
    """
    group = parser.add_argument_group("kernel options")

    def add(name: str, text: str, **details: Any) -> None:
        default = defaults.get(name, Options.model_fields[name].default)
        shown = "" if default is None else " (default: %(default)s)"
        group.add_argument(f"--{name.replace('_', '-')}", default=default, help=text + shown, **details)

    group.add_argument(
        "--executor",
        choices=(*ON_THIS_MACHINE, "ray") if with_ray else ON_THIS_MACHINE,
        default="builtin",
        help="builtin is the sandbox and the default; docker uses Docker or Podman; local has no sandbox"
        + "; ray uses the cluster at $RAY_ADDRESS" * with_ray,
    )
    group.add_argument("--image", help=f"for --executor docker (default: $KERNELEXEC_IMAGE, or {DEFAULT_IMAGE})")
    add("timeout", "time limit for each cell", metavar="SECONDS", type=float)
    add("working_directory", "where the code runs", metavar="DIR", type=_directory)
    add("env", "set an environment variable; may be repeated", metavar="NAME=VALUE", type=_assignment, action="append")
    add("python", "the interpreter that runs the code", metavar="PATH", type=os.path.expanduser)
    add("kernel", "use this installed Jupyter kernel", metavar="NAME")
    add("max_output", "characters of output kept for each cell", metavar="N", type=int)
    memory = SandboxOptions.model_fields["max_memory"].default
    add(
        "max_memory",
        f"memory limit (default: {memory} in the sandbox, 1024 in docker, else none)",
        metavar="MB",
        type=float,
    )
    _add_sandbox_flags(parser)


def _add_sandbox_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sandbox options", "Those that take a PATH or a NAME may be repeated.")

    def add(name: str, text: str, **details: Any) -> None:
        group.add_argument(_SANDBOX_ONLY[name], dest=name, default=None, help=text, **details)

    add("network", "allow the network, this machine's own ports included", action="store_true")
    add("mounts", "show a file or folder, read-only unless :rw", metavar="PATH[:rw]", type=_mount, action="append")
    add("isolation", "how the code is confined (default: auto)", choices=("auto", "namespaces", "landlock"))
    add("allowed_modules", "let the code import only the modules so named", metavar="NAME", action="append")
    add(
        "packages",
        "install a package, such as 'rich>=13' or a .whl file, for this run",
        metavar="NAME",
        action="append",
    )


def open_executor(arguments: argparse.Namespace, **options: Any) -> BaseCodeExecutor:
    given = {name: value for name in (*_COMMON, *_SANDBOX_ONLY) if (value := getattr(arguments, name)) is not None}
    misplaced = [flag for name, flag in _SANDBOX_ONLY.items() if name in given]
    if misplaced and arguments.executor == "local":
        raise OptionError(f"{', '.join(misplaced)} cannot be used with --executor local, which has no sandbox")
    if arguments.image is not None:
        if arguments.executor != "docker":
            raise OptionError("--image needs --executor docker")
        given["container_image"] = arguments.image
    executor: BaseCodeExecutor = EXECUTORS[arguments.executor](env=dict(arguments.env or ()), **given | options)
    return executor


def _mount(text: str) -> Mount:
    path = text[:-3] if text.lower().endswith((":rw", ":ro")) else text
    if not os.path.exists(os.path.expanduser(path)):
        raise argparse.ArgumentTypeError(f"{path!r} does not exist")
    return Mount(path=Path(path), writable=text.lower().endswith(":rw"))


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
