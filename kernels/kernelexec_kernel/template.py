"""The warm template: imports what kernels need once, then forks one for each request.

It never sees a session's code or data. A request carries only the socket on which the new kernel meets the host.
It can also fork a larger template, which imports more and then serves in the same way.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from kernelexec_kernel import keeper, processes, workers
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import compaction
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import python

_LAST_STEPS = (gc.collect, compaction.compact)


def main(descriptor: int) -> None:
    host = Channel(socket.socket(fileno=descriptor))
    system.set_name("kx-template")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Keepers reap themselves.
    # A collection writes to every object it visits, and a fork would have to copy those pages.
    gc.disable()
    with contextlib.suppress(EOFError, ConnectionError):
        request = host.receive()
        worker = request["worker"]  # For kernels that start cold there is none, and nothing is imported.
        imports = [functools.partial(importlib.import_module, name) for name in request["modules"]]
        imports.append(functools.partial(importlib.import_module, "kernelexec_kernel.workers.uploads"))
        _serve(host, [*imports, *workers.prepare(worker), *_LAST_STEPS] if worker else [_list_fonts])
    os._exit(0)


def _list_fonts() -> None:
    """Has another process make Matplotlib's list of fonts, which would take each cold kernel seconds."""
    folder = os.environ.get("MPLCONFIGDIR")
    if folder and not any(Path(folder).glob("fontlist-*.json")):
        command = [sys.executable, "-c", "import matplotlib.font_manager"]
        os.posix_spawn(sys.executable, command, os.environ, setsigdef=[signal.SIGCHLD])


def _serve(host: Channel, preloading: Iterable[Callable[[], object]]) -> None:
    steps = deque(preloading)
    steps.append(functools.partial(host.send, {"type": "warm"}))
    host.send({"type": "ready"})
    while True:
        # Requests go first, so that no session waits for more than one step of preloading.
        if steps and not host.descriptors and not select.select([host.socket], [], [], 0)[0]:
            try:
                steps.popleft()()
            except Exception:
                traceback.print_exc()  # A cell that needs the library meets the same error, and can report it.
            continue
        request = host.receive()
        link = host.descriptors.popleft()
        gc.freeze()
        with contextlib.suppress(OSError):  # Out of processes: the host sees its link close.
            if request["type"] == "extend":
                processes.spawn(functools.partial(_extend, host, link, request))
            else:
                processes.spawn(functools.partial(keeper.main, link))
        os.close(link)
        host.send({"type": "taken"})


def _extend(parent: Channel, link: int, request: Message) -> None:
    parent.close()
    host = Channel(socket.socket(fileno=link))
    with contextlib.suppress(EOFError, ConnectionError):
        report = python.extend_template(request)
        host.send({"type": "loaded", **report})
        if "threaded" not in report:
            _serve(host, _LAST_STEPS)
