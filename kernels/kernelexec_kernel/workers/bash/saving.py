"""Saves and loads the shell's directory, variables, functions, aliases, options and traps.

The file is JSON: `variables` (each with its attributes and items), `unset`, `directories` (the stack, current one
first), `arguments`, `script` (bash that defines the rest) and `unsaved`.
"""

from __future__ import annotations

import json
import os
import re
from shlex import quote

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.bash import variables
from kernelexec_kernel.workers.bash.shell import READ_AT_START, Shell
from kernelexec_kernel.workers.folders import located, portable

# A new shell sets these for itself.
_RENEWED = ("BASH", "BASH_VERSION", "BASH_LOADABLES_PATH", "HOSTNAME", "PWD", "SHLVL")
# Arguments, traps and options are read outside any function, which would have its own. The other traps are ours.
_DESCRIBE = r"""\builtin printf '%s\0' "$#" "$@"; \__kx_describe_for_saving
\builtin trap -p ALRM CHLD PIPE USR1 USR2; \builtin set +o
\builtin printf '\0'; \builtin declare -p"""
_DECLARED_WITHOUT_VALUE = re.compile(r"^declare -(\w+) (\w+)$", re.MULTILINE)


def save(shell: Shell, request: Message) -> Message:
    """Writes the shell's state to `request["path"]`."""
    status, output = shell.ask(_DESCRIBE.encode())
    if status:
        raise OSError("bash could not write its state; the disk may be full")
    fields = iter(os.fsdecode(output).split("\0"))

    def take(count: int) -> list[str]:
        return [portable(next(fields)) for _ in range(count)]

    arguments, directories, jobs = (take(int(next(fields))) for _ in range(3))
    found = {}
    while name := next(fields):
        attributes, items = next(fields), take(2 * int(next(fields)))
        found[name] = [attributes, items]
    script = next(fields)
    found.update({name: [attributes, []] for attributes, name in _DECLARED_WITHOUT_VALUE.findall(next(fields))})
    inherited = {name: ["x", ["0", portable(value)]] for name, value in os.environ.items()}
    state = {
        "variables": {name: each for name, each in found.items() if _is_saved(name) and each != inherited.get(name)},
        "unset": [name for name in inherited if name not in found and _is_saved(name) and name not in READ_AT_START],
        "directories": directories,
        "arguments": arguments,
        "script": script,
        "unsaved": [{"name": "<background jobs>", "reason": "processes cannot be saved"}] * bool(jobs),
    }
    with open(request["path"], "w") as file:
        json.dump(state, file)
    return {"unsaved": state["unsaved"]}


def load(shell: Shell, request: Message) -> Message:
    """Gives a new shell the state in `request["path"]`."""
    with open(request["path"]) as file:
        state = json.load(file)
    unsaved, (*_, last) = state["unsaved"], state["directories"]
    moves = [f"cd -- {quote(located(last))}"]
    moves += [f"pushd -- {quote(located(each))}" for each in reversed(state["directories"][:-1])]
    if shell.ask(os.fsencode(" && ".join(moves)))[0]:
        unsaved.append({"name": "<working directory>", "reason": "it no longer exists"})
    lines = [f"unset -v {name}" for name in state["unset"]]
    for name, (attributes, items) in state["variables"].items():
        lines += _declaration(name, attributes, [quote(located(each)) for each in items])
    if shell.ask(os.fsencode("\n".join([*lines, "shopt -s extglob", state["script"], "\\builtin :"])))[0]:
        unsaved.append({"name": "<functions and options>", "reason": "this bash could not read all of them"})
    shell.set_arguments([located(each) for each in state["arguments"]])
    return {"unsaved": unsaved}


def _is_saved(name: str) -> bool:
    return name not in _RENEWED and not variables.why_not_assignable(name)


def _declaration(name: str, attributes: str, quoted: list[str]) -> list[str]:
    """The other attributes come after the value, which they would evaluate or refuse."""
    kind = "".join(each for each in attributes if each in "aAn")
    if kind in ("a", "A"):
        value = "=({})".format(" ".join(f"[{key}]={item}" for key, item in zip(quoted[::2], quoted[1::2])))
    else:
        value = f"={quoted[1]}" if quoted else ""
    rest = attributes.replace(kind, "") if kind else attributes
    lines = [f"unset -v {name}", f"declare -g{kind} {name}{value}"]
    return lines + [f"declare -g{rest} {name}"] * bool(rest and kind != "n")
