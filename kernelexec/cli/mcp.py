"""`kernelexec mcp`: the executor as a Model Context Protocol server."""

import argparse
import asyncio
import contextlib
import queue
import re
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from kernelexec.api.base import BaseCodeExecutor, ManagedExecutor
from kernelexec.cli import exit_codes, flags
from kernelexec.errors import ClosedError, KernelExecError, OptionError
from kernelexec.servers.tokens import Tokens

_PORT = 8765
_EXIT_CODES = {signal.SIGINT: exit_codes.INTERRUPTED, signal.SIGTERM: 0, signal.SIGHUP: 0}

_DESCRIPTION = """\
Serve code execution to an MCP client, over stdio or streamable HTTP. The code
runs in a sandbox, and sees only the folders given with --mount or
--working-directory."""

_EXAMPLES = """\
examples:
  kernelexec mcp --mount ~/data
  kernelexec mcp --max-timeout 900 --answer-after 45
  kernelexec mcp --http --port 8765"""


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "mcp",
        help="serve code execution to an MCP client",
        usage="%(prog)s [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    flags.add_session_flags(parser)
    slow = parser.add_argument_group("slow cells")
    slow.add_argument(
        "--max-timeout",
        metavar="SECONDS",
        type=float,
        help="let the model ask for a timeout up to this (default: 600, unless --timeout is given)",
    )
    slow.add_argument(
        "--answer-after",
        metavar="SECONDS",
        type=float,
        help="after this, answer with the output so far, and let the model wait or stop",
    )
    http = parser.add_argument_group("HTTP options")
    http.add_argument("--http", action="store_true", help="serve streamable HTTP instead of stdio")
    flags.add_http_flags(http, _PORT)
    http.add_argument(
        "--public-host",
        metavar="NAME",
        type=_host_name,
        action="append",
        help="accept requests for this host name, such as a proxy's; may be repeated",
    )
    flags.add_executor_flags(parser)
    parser.set_defaults(handler=_handle)


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[[\da-fA-F:.]+\]", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} should be a name such as mcp.example.com, with no scheme or port")
    return text


def _handle(arguments: argparse.Namespace) -> int:
    for_http = ("host", "port", "token", "public_host")
    misplaced = [f"--{name.replace('_', '-')}" for name in for_http if getattr(arguments, name) is not None]
    if misplaced and not arguments.http:
        raise OptionError(f"{', '.join(misplaced)} can be used only with --http")
    endings = _catch_signals()
    options = {"state_dir": arguments.state_dir, "undo_depth": arguments.undo_depth}
    with flags.open_executor(arguments, **options) as executor:
        threading.Thread(target=_warm_up, args=(executor,), daemon=True).start()
        # The SDK's read of stdin cannot be cancelled, so the server gets a thread that nothing has to wait for.
        threading.Thread(target=_serve, args=(_prepare(executor, arguments), endings), daemon=True).start()
        ending = endings.get()
    if isinstance(ending, BaseException):
        raise ending
    return ending


def _catch_signals() -> "queue.SimpleQueue[int | BaseException]":
    """Returns a queue that gets an exit code for each signal, so that none can cut the cleanup short."""
    endings: queue.SimpleQueue[int | BaseException] = queue.SimpleQueue()
    for number in _EXIT_CODES:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda caught, _: endings.put(_EXIT_CODES[signal.Signals(caught)]))
    return endings


def _prepare(executor: BaseCodeExecutor, arguments: argparse.Namespace) -> Coroutine[Any, Any, None]:
    from kernelexec.servers import mcp

    times = {"max_timeout": arguments.max_timeout, "answer_after": arguments.answer_after}
    server = mcp.build_server(executor, _describe_folder(arguments), **times)
    if not arguments.http:
        return mcp.serve_stdio(server)
    listener = flags.listen(arguments)
    tokens = Tokens.choose(arguments.token)
    print(f"Serving MCP at {mcp.url_of(listener)}", file=sys.stderr, flush=True)
    return mcp.serve_http(server, listener, tokens, arguments.public_host or ())


def _serve(serving: Coroutine[Any, Any, None], endings: "queue.SimpleQueue[int | BaseException]") -> None:
    ending: int | BaseException = 0
    try:
        asyncio.run(serving)
    except* BrokenPipeError:
        ending = exit_codes.CLOSED_PIPE
    except* BaseException as errors:
        ending = errors
    endings.put(ending)


def _warm_up(executor: BaseCodeExecutor) -> None:
    try:
        if isinstance(executor, ManagedExecutor):
            with contextlib.suppress(ClosedError):
                executor.manager.warm_up()
    except KernelExecError as error:
        print(f"kernelexec: {error}", file=sys.stderr)


def _describe_folder(arguments: argparse.Namespace) -> str:
    folder = arguments.working_directory
    return f"The working directory is {folder.absolute()}, a folder of the user's." if folder else ""
