"""The `kernelexec` command. Each subcommand is a module whose `register` adds its parser and sets `handler`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from kernelexec.cli import doctor, exit_codes, lineage, mcp, run, serve, sessions
from kernelexec.errors import KernelExecError

__all__ = ["main"]

_SUBCOMMANDS = (run, lineage, sessions, serve, mcp, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # ASCII means that no locale is set, as under cron, not that the reader wants escapes.
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="backslashreplace")
    try:
        arguments = _build_parser().parse_args(argv)
        return int(arguments.handler(arguments))
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return exit_codes.CLOSED_PIPE
    except (KernelExecError, OSError) as error:
        print(f"kernelexec: {error}", file=sys.stderr)
        _discard_output()
        return exit_codes.CANNOT_RUN


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in someone's script would break when a similar flag is added.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(exit_codes.CANNOT_RUN, f"kernelexec: {message} (see `{self.prog} --help`)\n")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version  # Slow, and no other command needs it.

        print(f"kernelexec {version('kernelexec')}")
        parser.exit()


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kernelexec", description="Run code in stateful Jupyter kernels.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.register(commands.add_parser)
    return parser


def _discard_output() -> None:
    """Drops output that cannot be written, about which Python would complain when it flushes at exit."""
    with open(os.devnull, "wb") as nowhere:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:
                os.dup2(nowhere.fileno(), stream.fileno())
