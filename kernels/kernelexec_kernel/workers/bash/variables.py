"""The shell's variables, in and out as data."""

from __future__ import annotations

import os
import re
import reprlib
from shlex import quote

from kernelexec_kernel import values
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.bash.shell import Shell

_MOST_LISTED = 10_000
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
    value = items["0"] if kind == "string" else list(items.values()) if kind == "array" else items
    with open(request["path"], "wb") as file:
        values.dump(value, file, allow_pickle=False)
    return {}


def list_variables(shell: Shell, request: Message) -> Message:
    fields = iter(_fields(shell, "\\__kx_list_variables"))
    listed = []
    for name, attributes, count, start in zip(fields, fields, fields, fields):
        is_inherited = name in os.environ and os.environ[name][:100] == start
        if not (is_inherited or _COMPUTED.fullmatch(name) or _SETTINGS.fullmatch(name)):
            kind = _kind(attributes)
            summary = reprlib.repr(start) if kind == "string" else f"{int(count):,} items"
            listed.append({"name": name, "type": kind, "summary": summary})
    return {"variables": listed[:_MOST_LISTED]}


def _fields(shell: Shell, command: str) -> list[str]:
    status, output = shell.ask(command.encode())
    if status:
        raise OSError("bash could not write its answer; the disk may be full")
    return os.fsdecode(output).split("\0")[:-1]


def _kind(attributes: str) -> str:
    return "associative array" if "A" in attributes else "array" if "a" in attributes else "string"
