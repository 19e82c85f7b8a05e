"""`kernelexec serve`: the executor as an HTTP service."""

import argparse
from collections.abc import Callable
from pathlib import Path

from kernelexec.api.base import ManagedExecutor
from kernelexec.cli import flags
from kernelexec.errors import OptionError
from kernelexec.extras import requiring
from kernelexec.options import Arguments, Options
from kernelexec.platforms import Mount
from kernelexec.servers.audit_log import AuditLog
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.tokens import Tokens

_PORT = 8700
_EXECUTOR_OPTIONS = ("state_dir", "undo_depth", "max_sessions", "idle_timeout", "ttl")

_DESCRIPTION = """\
Serve sandboxed code execution over HTTP. One port speaks kernelexec's own API
(under /v1/), Open WebUI's terminal protocol (under /open-webui/), Vertex AI's
sandbox API and E2B's code interpreter API."""

_EXAMPLES = """\
examples:
  kernelexec serve
  kernelexec serve --port 8700 --state-dir ~/sessions"""


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "serve",
        help="serve code execution over HTTP",
        usage="%(prog)s [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    flags.add_http_flags(parser, _PORT)
    flags.add_session_flags(parser)
    parser.add_argument("--audit-log", metavar="FILE", type=Path, help="append what sessions do to this, as JSON lines")
    parser.add_argument(
        "--share",
        metavar="NAME=PATH[:rw]",
        type=_share,
        action="append",
        help="let clients mount this folder, or one in it, by name; may be repeated",
    )
    limits = parser.add_argument_group("limits")

    def add(owner: type[Arguments], name: str, kind: type, text: str, unit: str = "SECONDS") -> None:
        limits.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar="N" if kind is int else unit,
            default=owner.model_fields[name].default,
            help=text if owner.model_fields[name].default is None else f"{text} (default: %(default)s)",
        )

    add(Capacity, "max_calls", int, "calls that may run or wait at a time")
    add(Capacity, "max_timeout", float, "the longest timeout that a client may ask for")
    add(Options, "max_sessions", int, "sessions that have a kernel at a time")
    add(Capacity, "max_sessions_per_token", int, "sessions that one token may hold")
    add(Options, "idle_timeout", float, "an unused session gives up its kernel after this")
    add(Options, "ttl", float, "an unused session is deleted after this")
    add(Capacity, "max_transfer", float, "the largest file that a client may upload or download", "MB")
    add(
        Capacity, "max_session_memory", float, "the most memory that a client may ask for (default: --max-memory)", "MB"
    )
    add(Capacity, "grace", float, "time for running cells to finish after SIGTERM")
    flags.add_executor_flags(parser, with_ray=True, timeout=None)
    parser.set_defaults(handler=_handle)


def _share(text: str) -> tuple[str, Mount]:
    name, equals, path = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} should have the form NAME=PATH, or NAME=PATH:rw")
    mount = flags.parse_mount(path)
    return name, Mount(path=mount.path.resolve(), writable=mount.writable)


def _handle(arguments: argparse.Namespace) -> int:
    with requiring("server", "fastapi"):
        from kernelexec.servers.http.server import serve
        from kernelexec.servers.http.service import Service

    capacity = Capacity.check(**{name: getattr(arguments, name) for name in Capacity.model_fields})
    if arguments.timeout is None:
        arguments.timeout = min(Options.model_fields["timeout"].default, capacity.max_timeout)
    elif arguments.timeout > capacity.max_timeout:
        raise OptionError(f"--timeout {arguments.timeout:g} is above --max-timeout {capacity.max_timeout:g}")
    options = {name: getattr(arguments, name) for name in _EXECUTOR_OPTIONS}
    options["on_audit"] = arguments.audit_log and AuditLog(arguments.audit_log.expanduser().absolute())
    shares = dict(arguments.share or ())
    if shares and arguments.executor == "local":
        raise OptionError("--share cannot be used with --executor local, which has no sandbox")
    with flags.listen(arguments) as listener, flags.open_executor(arguments, **options) as executor:
        assert isinstance(executor, ManagedExecutor)
        state_folder = Options.check(state_dir=arguments.state_dir).state_folder
        serve(Service(executor, Tokens.choose(arguments.token), state_folder, capacity, shares), listener)
    return 0
