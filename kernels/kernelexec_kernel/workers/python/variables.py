"""A namespace's variables, in and out through files. Also used inside a stock ipykernel."""

from __future__ import annotations

import types
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.platforms import system
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import past, sql_names
from kernelexec_kernel.workers.python.summaries import summarise, type_name
from kernelexec_kernel.workers.requests import listing


def set_variable(shell: Any, request: Message) -> Message:
    is_new = request["name"] not in shell.user_ns
    try:
        with open(request["path"], "rb") as file:
            shell.user_ns[request["name"]] = values.load(file, allow_pickle=True)
    except (values.DecodeError, OSError) as error:
        return {"refusal": str(error)}
    sql_names.note_changes(shell, [request["name"]])
    past.note_set(request["name"])
    return {"missing": is_new}


def unset_variable(shell: Any, request: Message) -> Message:
    """Takes back a value that turned out too large."""
    shell.user_ns.pop(request["name"], None)
    system.return_free_memory()
    return {}


def get_variable(shell: Any, request: Message) -> Message:
    if request["name"] not in shell.user_ns:
        return {"missing": True}
    try:
        with open(request["path"], "wb") as file:
            values.dump(shell.user_ns[request["name"]], file, allow_pickle=request["allow_pickle"])
    except (values.EncodeError, OSError) as error:
        return {"refusal": str(error)}
    return {}


def list_variables(shell: Any, request: Message) -> Message:
    found = user_variables(shell).items()
    reply = listing([{"name": name, "type": type_name(each), "summary": summarise(each)} for name, each in found])
    return {**reply, "origins": past.origins(), "imports": past.imports(shell)} if request.get("with_past") else reply


def user_variables(shell: Any) -> dict[str, Any]:
    return {name: value for name, value in list(shell.user_ns.items()) if is_user_variable(shell, name, value)}


def is_user_variable(shell: Any, name: object, value: Any) -> bool:
    """Tells whether a name is a user's variable, rather than IPython's own, a private one or an import."""
    return (
        type(name) is str
        and not name.startswith("_")
        and not (name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value)
        and not _is_imported(name, value)
    )


def _is_imported(name: str, value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType or kind is types.BuiltinFunctionType:
        return bool(value.__name__ == name and value.__module__ != "__main__")
    if issubclass(kind, type):  # Not through its metaclass, which may be a cell's.
        own_name, attributes = (vars(type)[field].__get__(value) for field in ("__name__", "__dict__"))
        return bool(own_name == name and attributes.get("__module__") not in ("__main__", "abc", "types"))
    return issubclass(kind, types.ModuleType)


HANDLERS = {
    "set_variable": set_variable,
    "unset_variable": unset_variable,
    "get_variable": get_variable,
    "variables": list_variables,
    **sql_names.HANDLERS,
}
