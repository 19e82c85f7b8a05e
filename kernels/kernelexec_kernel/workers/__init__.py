"""The workers that run code, one process for each language that a session uses.

A worker is a module with `main(channel, settings, argument)`, which runs in a fork of the front. Its name is the
module's, optionally followed by `:argument`. It sends `ready` once; then, for each request, `started` when it can
be interrupted, any `stream`, `display` and `clear` messages, and one `reply`. Descriptors 1 and 2 are captured.
A worker that takes snapshots may mark a reply `freezing`, and then sends `frozen` with the snapshot's socket.
One that sends `stack_pipe` with a pipe writes its stack there when it is ended with `LAST_WORDS`.
A module may also have `prepare()`, which the template calls before its first fork; it returns further steps
that are worth doing there while nobody waits.
"""

from __future__ import annotations

import importlib
import signal
from collections.abc import Callable
from types import ModuleType

from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import folders, limits, search_paths


def prepare(name: str) -> list[Callable[[], object]]:
    module = _module(name)
    return list(module.prepare()) if hasattr(module, "prepare") else []


def run(name: str, settings: Message, channel: Channel) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    limits.begin(settings.get("max_memory"))
    search_paths.extend(settings)
    folders.enter_cwd(settings)
    _module(name).main(channel, settings, name.partition(":")[2])


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.partition(':')[0]}")
