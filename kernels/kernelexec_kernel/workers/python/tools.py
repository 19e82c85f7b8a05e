"""Stand-ins for the host's functions. Each call crosses to the host as data, and waits on a socket of its own."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import inspect
import os
import secrets
import socket
from collections.abc import Callable, Iterable
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers.python.link import link

_exchange = ""


class _Source(str):
    """Text that a signature shows as it was written."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class StandIns:
    """The stand-ins for an executor's tools, and for those that have come with a cell."""

    def __init__(self, descriptions: list[Message], exchange: str) -> None:
        global _exchange
        _exchange = exchange
        self._known = {each["name"]: (each, _stand_in(each)) for each in descriptions}

    def offer(self, shell: Any, descriptions: Iterable[Message]) -> None:
        """Defines each tool whose name no cell has taken for something else."""
        for each in descriptions:
            earlier, outdated = self._known.get(each["name"], (None, None))
            if each != earlier:
                self._known[each["name"]] = each, _stand_in(each)
                if outdated and shell.user_ns.get(each["name"]) is outdated:
                    del shell.user_ns[each["name"]]
        for name, (_, tool) in self._known.items():
            if name not in shell.user_ns:
                shell.push({name: tool}, interactive=False)


def _stand_in(description: Message) -> Callable[..., Any]:
    name, is_async = description["name"], description["is_async"]

    def tool(*args: Any, **kwargs: Any) -> Any:
        # Async code expects something to await, and any other code the value.
        if is_async and asyncio._get_running_loop():
            return asyncio.to_thread(call, name, args, kwargs)
        return call(name, args, kwargs)

    def source(text: str | None) -> Any:
        return inspect.Parameter.empty if text is None else _Source(text)

    parameters = [
        inspect.Parameter(
            label, getattr(inspect.Parameter, kind), default=source(default), annotation=source(annotation)
        )
        for label, kind, default, annotation in description["parameters"]
    ]
    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = description["doc"]
    tool.__signature__ = inspect.Signature(parameters, return_annotation=source(description["returns"]))  # type: ignore[attr-defined]
    return tool


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not link.connected:
        raise RuntimeError(f"{name}() cannot be called from a child process")
    file_name = secrets.token_hex(8)
    paths = [os.path.join(_exchange, file_name)]
    try:
        with open(paths[0], "wb") as file:
            try:
                values.dump([list(args), kwargs], file)
            except values.EncodeError as error:
                raise TypeError(f"{name}() takes only data: {error}") from None
        answer = _ask({"type": "call", "tool": name, "file": file_name})
        if answer["raised"]:
            raise _rebuild(**answer["raised"])
        paths.append(answer["path"])
        with open(answer["path"], "rb") as result:
            return values.load(result)
    finally:
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _ask(message: Message) -> Message:
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # Whatever default timeout a cell has set.
    with ours:
        channel = Channel(ours)
        try:
            with theirs:  # Open until the front has it, since macOS may discard a socket that only a message holds.
                link.send(message, [theirs.fileno()])
                channel.receive()
            return channel.receive()
        except EOFError:
            raise RuntimeError(f"{message['tool']}() can be called only while a cell is running") from None


def _rebuild(name: str, base: str, message: str) -> BaseException:
    """Returns an exception with the host's type name, which `except` clauses for its built-in base catch."""
    kind = getattr(builtins, base, Exception)
    error: BaseException = (kind if name == kind.__name__ else type(name, (kind,), {"__module__": "builtins"}))(message)
    return error
