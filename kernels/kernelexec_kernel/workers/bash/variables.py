"""The shell's variables as data, and its saved state: directory, variables, functions, aliases, options and traps."""

from __future__ import annotations

import json
import os
import re
import reprlib
import signal
import string
from collections.abc import Sequence
from shlex import quote

from kernelexec_kernel import values
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.bash.shell import READ_AT_START, Shell
from kernelexec_kernel.workers.folders import located, portable
from kernelexec_kernel.workers.requests import listing

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# bash computes these, evaluates what is assigned to them, or refuses it.
_COMPUTED = re.compile(
    r"_|__kx_.*|BASH(PID|OPTS|_(ALIASES|ARG[CV]0?|CMDS|COMMAND|LINENO|SOURCE|SUBSHELL|VERSINFO|XTRACEFD))|DIRSTACK"
    r"|EPOCH(REALTIME|SECONDS)|E?UID|FUNCNAME|GROUPS|HISTCMD|LINENO|OPTIND|PIPESTATUS|PPID|S?RANDOM|SECONDS|SHELLOPTS"
)
# These change how it behaves.
_SETTINGS = re.compile(
    r"BASH(_.*)?|CDPATH|COMP_.*|ENV|(EXEC|F|GLOB)IGNORE|FUNCNEST|HIST(CONTROL|FILE|FILESIZE|IGNORE|SIZE|TIMEFORMAT)"
    r"|HOME|HOSTNAME|(HOST|MACH|OS)TYPE|IFS|LANG|LC_.*|MAIL(CHECK|PATH)?|(OLD)?PWD|OPT(ARG|ERR)|PATH|POSIXLY_CORRECT"
    r"|PROMPT_COMMAND|PS[0-4]|SHELL|SHLVL|TERM|TIMEFORMAT|TMOUT|TMPDIR"
)
# A new shell sets these for itself.
_RENEWED = ("BASH", "BASH_VERSION", "BASH_LOADABLES_PATH", "HOSTNAME", "PWD", "SHLVL")
# Arguments, traps and options are read outside any function, which would have its own. Each command is redirected by
# itself, so that what a trap prints between them goes elsewhere.
_END_FIELD = r"\builtin printf '\0' >>"
_DESCRIBE = (
    r"""\builtin printf '%s\0' "$#" "$@" >>""",
    r"\__kx_save_to",
    r"\builtin set +o >>",
    _END_FIELD,
    r"\builtin trap -p >>",
    _END_FIELD,
    r"\builtin declare -p >>",
)
# These are assigned, since declaring them afresh would end their special meaning.
_COUNTERS = ("OPTIND", "SECONDS")
_GUARDED_SIGNALS = ("HUP", "INT", "TERM")
_GUARD = re.compile(r"\{ __kx_leave \d+; \} 2>/dev/null")
_TRAP = re.compile(r"^trap -- ((?:'[^']*'|\\')+) (?:SIG)?(\S+)$", re.MULTILINE)
_DECLARED_WITHOUT_VALUE = re.compile(r"^declare -(\w+) (\w+)$", re.MULTILINE)


def why_not_assignable(name: str) -> str | None:
    if not _NAME.fullmatch(name):
        return f"{name!r} is not a name that a bash variable can have"
    return f"{name} is one of bash's special variables" if _COMPUTED.fullmatch(name) else None


def set_variable(shell: Shell, request: Message) -> Message:
    name = request["name"]
    if reason := why_not_assignable(name):
        return {"refusal": reason}
    if _SETTINGS.fullmatch(name):
        return {"refusal": f"{name} is one of bash's special variables"}
    with open(request["path"], "rb") as file:
        text = str(values.load(file, allow_pickle=True))
    if "\0" in text:
        return {"refusal": "a bash variable cannot hold a NUL character"}
    # Unset first: with the integer attribute the text would be evaluated, and a reference would pass it on.
    command = f"\\builtin unset -n {name} && \\builtin unset -v {name} && {name}={quote(text)}"
    status, _ = shell.ask(os.fsencode(command))
    return {"refusal": f"{name} is read-only"} if status else {}


def get_variable(shell: Shell, request: Message) -> Message:
    name = request["name"]
    fields = _fields(shell, f"\\__kx_read_variable {name}") if _NAME.fullmatch(name) else []
    if not fields:
        return {"missing": True}
    kind, items = _kind(fields[0]), dict(zip(fields[1::2], fields[2::2]))
    if kind == "string" and not items:
        return {"missing": True}
    value = items["0"] if kind == "string" else _array(items) if kind == "array" else items
    with open(request["path"], "wb") as file:
        values.dump(value, file, allow_pickle=False)
    return {}


def _array(items: dict[str, str]) -> list[str] | dict[int, str]:
    """Returns a list, unless the array has gaps, which a list would close."""
    numbered = {int(position): item for position, item in items.items()}
    return list(numbered.values()) if list(numbered) == list(range(len(numbered))) else numbered


def list_variables(shell: Shell, request: Message) -> Message:
    fields = iter(_fields(shell, "\\__kx_list_variables"))
    listed = []
    for name, attributes, count, start in zip(fields, fields, fields, fields):
        is_inherited = name in os.environ and os.environ[name][:100] == start
        if not (is_inherited or _COMPUTED.fullmatch(name) or _SETTINGS.fullmatch(name)):
            kind = _kind(attributes)
            summary = reprlib.repr(start) if kind == "string" else f"{int(count):,} items"
            listed.append({"name": name, "type": kind, "summary": summary})
    return listing(listed)


def _fields(shell: Shell, command: str) -> list[str]:
    status, output = shell.ask(command.encode())
    if status:
        raise OSError("bash could not write its answer; the disk may be full")
    return os.fsdecode(output).split("\0")[:-1]


def _kind(attributes: str) -> str:
    return "associative array" if "A" in attributes else "array" if "a" in attributes else "string"


def save(shell: Shell, request: Message) -> Message:
    """Writes the shell's state to `request["path"]`."""
    status, output = shell.collect(*_DESCRIBE)
    if status:
        raise OSError("bash could not write its state; the disk may be full")
    fields = iter(os.fsdecode(output).split("\0"))

    def take(count: int) -> list[str]:
        return [portable(next(fields)) for _ in range(count)]

    arguments = take(int(next(fields)))
    descriptors, disabled, jobs = (next(fields).split() for _ in range(3))
    options_taken = string.ascii_lowercase.find(next(fields))
    directories = take(int(next(fields)))
    found = {}
    while name := next(fields):
        attributes, items = next(fields), take(2 * int(next(fields)))
        found[name] = [attributes, items]
    script, traps = next(fields), next(fields)
    found.update({name: [attributes, []] for attributes, name in _DECLARED_WITHOUT_VALUE.findall(next(fields))})
    inherited = {name: ["x", ["0", portable(value)]] for name, value in os.environ.items()}
    unsaved = [{"name": "<background jobs>", "reason": "processes cannot be saved"}] if jobs else []
    unsaved += [{"name": f"<descriptor {each}>", "reason": "open descriptors cannot be saved"} for each in descriptors]
    if shell.is_seeded:
        unsaved.append({"name": "RANDOM", "reason": "bash does not tell the state of a seeded generator"})
    # In this order, since a trap or a missing builtin could get in the way of what follows it.
    commands = {
        **{name: _counter_command(name, found[name][1] if name in found else []) for name in _COUNTERS},
        **{f"<option {at + 1} of getopts>": "\\__kx_next_option" for at in range(options_taken)},
        **_limit_commands(shell, is_posix="set -o posix" in script.splitlines()),
        **_trap_commands(traps),
    }
    if found.get("BASH_XTRACEFD", ["", []])[1] == ["0", "1"]:  # Any above 2 is named as a descriptor.
        commands["BASH_XTRACEFD"] = "BASH_XTRACEFD=1"
    if disabled:
        commands["<disabled builtins>"] = f"\\builtin enable -n {' '.join(map(quote, disabled))}"
    state = {
        "variables": {name: each for name, each in found.items() if _is_saved(name) and each != inherited.get(name)},
        "unset": [name for name in inherited if name not in found and _is_saved(name) and name not in READ_AT_START],
        "directories": directories,
        "arguments": arguments,
        "script": script,
        "commands": commands,
        "unsaved": unsaved,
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
    for name, command in state.get("commands", {}).items():
        if shell.tell(command):
            unsaved.append({"name": name, "reason": "the new shell refused it"})
    return {"unsaved": unsaved}


def _counter_command(name: str, items: Sequence[str]) -> str:
    if items and re.fullmatch(r"-?[0-9]+", items[1]):
        return f"{name}={items[1]}"
    # A cell has unset it, which made it an ordinary variable.
    return f"\\builtin unset -v {name}" + (f" && {name}={quote(located(items[1]))}" if items else "")


def _limit_commands(shell: Shell, *, is_posix: bool) -> dict[str, str]:
    """Returns a command for each limit that a cell has changed. The others are the sandbox's, and may differ later."""
    first = dict(shell.first_limits)
    if is_posix:  # Its blocks are half the size.
        first.update({key: str(2 * int(each)) for key, each in first.items() if key[-1] in "cf" and each.isdigit()})
    changed = {option: value for option, value in shell.limits().items() if value != first.get(option)}
    return {f"<ulimit {option}>": f"\\builtin ulimit {option} {value}" for option, value in changed.items()}


def _trap_commands(listing: str) -> dict[str, str]:
    """Returns a command for each trap that a cell has set or removed, given what `trap -p` printed."""
    actions = dict.fromkeys(_GUARDED_SIGNALS, "-") | {name: action for action, name in _TRAP.findall(listing)}
    # The shell inherits what this process ignores, except for the two that `subprocess` resets.
    ignored = {each.name[3:] for each in signal.Signals if signal.getsignal(each) == signal.SIG_IGN} - {"PIPE", "XFSZ"}
    return {
        f"<trap for {name}>": f"\\builtin trap -- {action} {name}"
        for name, action in actions.items()
        if name not in ("EXIT", "URG", *ignored) and not _GUARD.fullmatch(action[1:-1])
    }


def _is_saved(name: str) -> bool:
    return name not in _RENEWED and not why_not_assignable(name)


def _declaration(name: str, attributes: str, quoted: list[str]) -> list[str]:
    """Returns the commands that declare a variable.

    Other attributes follow the value, which they would evaluate or refuse.
    """
    kind = "".join(each for each in attributes if each in "aAn")
    if kind in ("a", "A"):
        value = "=({})".format(" ".join(f"[{key}]={item}" for key, item in zip(quoted[::2], quoted[1::2])))
    else:
        value = f"={quoted[1]}" if quoted else ""
    rest = attributes.replace(kind, "") if kind else attributes
    lines = [f"unset -v {name}", f"declare -g{kind} {name}{value}"]
    return [*lines, f"declare -g{rest} {name}"] if rest and kind != "n" else lines
