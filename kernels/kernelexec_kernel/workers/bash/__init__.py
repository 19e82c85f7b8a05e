"""The bash worker, which drives one long-lived shell."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from kernelexec_kernel import values
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import folders, requests
from kernelexec_kernel.workers.bash import variables
from kernelexec_kernel.workers.bash.shell import Shell, ShellEndedError

_SETS_ERREXIT = re.compile(r"\bset\s+(-\w*e|-o\s+errexit)")
_STILL_STRICT = "`set -e` from an earlier cell is still on, so a cell ends at its first failure. `set +e` turns it off."


def main(channel: Channel, settings: Message, argument: str) -> None:
    folders.remember(settings)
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
    code = request["code"]
    if "\0" in code:
        return {"refusal": "bash code cannot contain a NUL character"}
    for reason in filter(None, map(variables.why_not_assignable, request["env"])):
        return {"refusal": f"env cannot be set: {reason}"}
    was_strict = "e" in shell.flags and not _SETS_ERREXIT.search(code)
    status = shell.run_cell(os.fsencode(code), request["number"], request["env"])
    return {"exit_code": status, "notices": [_STILL_STRICT] if status and was_strict and "e" in shell.flags else []}


def _refuse(shell: Shell, request: Message) -> Message:
    return {"refusal": f"bash does not support {request['type']!r}"}


_HANDLERS: dict[str, Callable[[Shell, Message], Message]] = {
    "start": lambda shell, request: {},
    "execute": _execute,
    "set_variable": variables.set_variable,
    "get_variable": variables.get_variable,
    "variables": variables.list_variables,
    "save": variables.save,
    "load": variables.load,
}
