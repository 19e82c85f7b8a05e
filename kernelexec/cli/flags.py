"""The flags that subcommands share, and the executor, socket and store that they describe."""

import argparse
import contextlib
import os
import socket
from pathlib import Path
from typing import Any

from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.executors import DEFAULT_IMAGE, ON_THIS_MACHINE, open_by_name
from kernelexec.errors import OptionError, StateError
from kernelexec.network.secrets import Secret
from kernelexec.options import DefaultSeconds, Options
from kernelexec.platforms import Mount
from kernelexec.platforms.sandbox_options import SandboxOptions
from kernelexec.servers import listening
from kernelexec.servers.tokens import TOKEN_VARIABLE
from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store

_COMMON = ("working_directory", "timeout", "python", "kernel", "max_output", "max_memory", "preload")
_SANDBOX_ONLY = {
    "network": "--network",
    "allowed_hosts": "--allow-host",
    "mounts": "--mount",
    "isolation": "--isolation",
    "max_disk": "--max-disk",
    "max_file_size": "--max-file-size",
    "allowed_modules": "--allow-module",
    "packages": "--package",
}
_HOST = "127.0.0.1"
_STATE_DIR_VARIABLE = "KERNELEXEC_STATE_DIR"


def add_executor_flags(parser: argparse.ArgumentParser, *, with_ray: bool = False, **defaults: Any) -> None:
    """Adds the flags. Each has the engine's default, unless the subcommand gives its own.

    `with_ray` is for a subcommand that does not count on its cells seeing this machine's folders.
    """
    group = parser.add_argument_group("kernel options")
    defaults.setdefault("timeout", DefaultSeconds(Options.model_fields["timeout"].default))

    def add(name: str, text: str, **details: Any) -> None:
        default = defaults.get(name, Options.model_fields[name].default)
        shown = "" if default is None else " (default: %(default)s)"
        group.add_argument(f"--{name.replace('_', '-')}", default=default, help=text + shown, **details)

    group.add_argument(
        "--executor",
        choices=(*ON_THIS_MACHINE, "ray") if with_ray else ON_THIS_MACHINE,
        default="builtin",
        help="builtin is the sandbox and the default; docker uses Docker or Podman; local has no sandbox"
        + ("; ray uses the cluster at $RAY_ADDRESS" if with_ray else ""),
    )
    group.add_argument("--image", help=f"for --executor docker (default: $KERNELEXEC_IMAGE, or {DEFAULT_IMAGE})")
    add("timeout", "time limit for each cell", metavar="SECONDS", type=float)
    add("working_directory", "where the code runs", metavar="DIR", type=_directory)
    add("env", "set an environment variable; may be repeated", metavar="NAME=VALUE", type=_assignment, action="append")
    add("python", "the interpreter that runs the code", metavar="PATH", type=os.path.expanduser)
    add("kernel", "use this installed Jupyter kernel", metavar="NAME")
    add("max_output", "characters of output kept for each cell", metavar="N", type=int)
    memory = "memory limit, or auto for a third of the machine's (default: auto; none for --executor local)"
    add("max_memory", memory, metavar="MB", type=_memory)
    add("preload", "import a module ahead of sessions, in place of the default ones", metavar="NAME", action="append")
    group.add_argument(
        "--secret",
        metavar="NAME[=HOST,...]",
        action="append",
        help="put this variable's value into requests to those hosts, hidden from the code; may be repeated",
    )
    _add_sandbox_flags(parser)


def _add_sandbox_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sandbox options", "Those that take a PATH, a NAME or a HOST may be repeated.")

    def add(name: str, text: str, **details: Any) -> None:
        group.add_argument(_SANDBOX_ONLY[name], dest=name, default=None, help=text, **details)

    add("network", "allow the network, this machine's own ports included", action="store_true")
    add(
        "allowed_hosts",
        "allow one host, such as api.example.com, *.example.org or db:5432",
        metavar="HOST",
        action="append",
    )
    add("mounts", "show a file or folder, read-only unless :rw", metavar="PATH[:rw]", type=parse_mount, action="append")
    add("isolation", "how the code is confined (default: auto)", choices=("auto", "namespaces", "landlock", "portable"))
    for name, text in (
        ("max_disk", "disk limit for each session"),
        ("max_file_size", "the largest file that code can write"),
    ):
        add(name, f"{text} (default: {SandboxOptions.model_fields[name].default})", metavar="MB", type=float)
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
    if "allowed_hosts" in given:
        if "network" in given:
            raise OptionError("--network allows every host, so it cannot be combined with --allow-host")
        given["network"] = given.pop("allowed_hosts")
    given["secrets"] = dict(map(_read_secret, arguments.secret or ()))
    if arguments.image is not None:
        if arguments.executor != "docker":
            raise OptionError("--image needs --executor docker")
        given["container_image"] = arguments.image
    return open_by_name(arguments.executor, env=dict(arguments.env or ()), **given | options)


def _read_secret(text: str) -> tuple[str, Secret]:
    """Takes the value from the environment, since other users can read a command line."""
    name, _, hosts = text.partition("=")
    if name not in os.environ:  # The text is not repeated, in case it holds the value.
        raise OptionError("--secret takes the name of an environment variable that is set, and never the value itself")
    try:
        return name, Secret(os.environ[name], hosts.split(",") if hosts else ())
    except OptionError as error:
        problem = "After the = come its hosts, such as api.example.com" if "hosts" in str(error) else error
        raise OptionError(f"Invalid --secret {name}. {problem}") from None


def parse_mount(text: str) -> Mount:
    """Reads a flag's PATH, which may end with :rw or :ro."""
    path = text[:-3] if text.lower().endswith((":rw", ":ro")) else text
    if not os.path.exists(os.path.expanduser(path)):
        raise argparse.ArgumentTypeError(f"{path!r} does not exist")
    return Mount(path=Path(path), writable=text.lower().endswith(":rw"))


def _memory(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of MB nor auto") from None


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


def add_session_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--state-dir", metavar="DIR", help="a folder or a bucket's URL for sessions (default: they end with the server)"
    )
    parser.add_argument("--undo-depth", metavar="N", type=int, help="how many cells can be undone (default: 1)")


def add_http_flags(parser: argparse._ActionsContainer, default_port: int) -> None:
    """Adds the flags for listening on HTTP. Each is None unless it is given."""
    parser.add_argument("--host", help=f"the address to listen on (default: {_HOST})")
    parser.add_argument("--port", type=_port, help=f"0 picks a free one (default: {default_port})")
    parser.add_argument(
        "--token",
        action="append",
        help=f"accept this bearer token; may be repeated (default: ${TOKEN_VARIABLE}, or a new one that is printed)",
    )
    parser.set_defaults(default_port=default_port)


def listen(arguments: argparse.Namespace) -> socket.socket:
    port = arguments.default_port if arguments.port is None else arguments.port
    return listening.listen(arguments.host or _HOST, port)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def add_output_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir",
        metavar="DIR",
        type=lambda text: Path(os.path.expanduser(text)),
        default="charts",
        help="where charts go (default: %(default)s)",
    )


def add_state_dir_flag(parser: argparse.ArgumentParser) -> None:
    text = f"where sessions are saved (default: ${_STATE_DIR_VARIABLE}, or ~/.local/state/kernelexec)"
    parser.add_argument("--state-dir", metavar="DIR", default=argparse.SUPPRESS, help=text)


def open_store(arguments: argparse.Namespace) -> Store:
    state_home = os.environ.get("XDG_STATE_HOME", "")
    default = os.path.join(state_home if os.path.isabs(state_home) else "~/.local/state", "kernelexec")
    path = os.path.expanduser(getattr(arguments, "state_dir", os.environ.get(_STATE_DIR_VARIABLE) or default))
    if "://" in path:
        raise OptionError(f"This command needs a folder for --state-dir, not {path!r}. `serve` and `mcp` take a URL.")
    if not path or (os.path.lexists(path) and not os.path.isdir(path)):
        raise OptionError(f"The state directory {path!r} is not a directory")
    return Store(Path(path))


def read_manifest(folder: Path) -> Manifest | None:
    """Returns a session's manifest, or None if it is missing or damaged. Opening the session explains any damage."""
    with contextlib.suppress(StateError):
        return Manifest.read(folder)
    return None
