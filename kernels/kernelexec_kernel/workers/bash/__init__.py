"""The bash worker, which drives one long-lived shell."""

from __future__ import annotations

import os
from collections.abc import Callable

from kernelexec_kernel import values
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import requests
from kernelexec_kernel.workers.bash import variables
from kernelexec_kernel.workers.bash.shell import Shell, ShellEndedError


def main(channel: Channel, settings: Message, argument: str) -> None:
    try:
        shell = Shell(argument, settings["exchange"])
        channel.send({"type": "ready", "takes_pipes": True})
        while True:
            if shell.wait(channel.socket.fileno()):
                for request in channel.read():
                    _serve(shell, channel, request)
    except ShellEndedError as ended:
        os._exit(ended.exit_code)


def _serve(shell: Shell, channel: Channel, request: Message) -> None:
    requests.take_pipes(channel)
    shell.interrupts = 0
    channel.send({"type": "started"})
    try:
        reply = _HANDLERS.get(request["type"], _refuse)(shell, request)
    except (OSError, ValueError, values.DecodeError, values.EncodeError) as error:
        reply = {"refusal": str(error)}
    channel.send({**reply, "type": "reply"})


def _execute(shell: Shell, request: Message) -> Message:
    code = request["code"].removeprefix("\ufeff").replace("\r\n", "\n")
    if "\0" in code:
        return {"refusal": "bash code cannot contain a NUL character"}
    for reason in filter(None, map(variables.why_not_assignable, request["env"])):
        return {"refusal": f"env cannot be set: {reason}"}
    return {"exit_code": shell.run_cell(os.fsencode(code), request["number"], request["env"])}


def _refuse(shell: Shell, request: Message) -> Message:
    return {"refusal": f"bash does not support {request['type']!r}"}


_HANDLERS: dict[str, Callable[[Shell, Message], Message]] = {
    "start": lambda shell, request: {},
    "execute": _execute,
    "set_variable": variables.set_variable,
    "get_variable": variables.get_variable,
    "variables": variables.list_variables,
}
