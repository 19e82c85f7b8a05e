"""Sets the variables aside during a rerun, so that each cell sees only what it would have seen at its time."""

from __future__ import annotations

import sys
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import own_modules, past, sql_names

_values: dict[str, tuple[object, object]] = {}
_modules: dict[str, Any] = {}


def set_aside(shell: Any, request: Message) -> Message:
    namespace = shell.user_ns
    _values.update({name: (namespace.pop(name), past.trail(name)) for name in request["names"] if name in namespace})
    _modules.update({name: sys.modules.pop(name) for name in own_modules.loaded()})  # They have state of their own.
    shell.history_manager.is_replaying = True
    return {}


def put_back(shell: Any, request: Message) -> Message:
    """Gives names the values that they had, and unbinds those that had none."""
    for name in request["names"]:
        shell.user_ns.pop(name, None)
        if name in _values:
            shell.user_ns[name], trail = _values.pop(name)
            past.restore_trail(name, trail)
    sql_names.note_changes(shell, request["names"])
    if request["is_last"]:
        sys.modules.update({name: each for name, each in _modules.items() if name not in sys.modules})
        _values.clear()
        _modules.clear()
        shell.history_manager.is_replaying = False
    return {}


HANDLERS = {"set_aside": set_aside, "put_back": put_back}
