"""The first process of a kernel. It starts the front, and outlives it to end whatever is left.

The host's link is the lifeline: however the host ends, the link closes and the kernel goes with it.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket

from kernelexec_kernel import processes
from kernelexec_kernel.front import Front
from kernelexec_kernel.front.reactor import watch_children
from kernelexec_kernel.wire import Channel, Message


def main(descriptor: int) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.set_name("kx-keeper")
    processes.adopt_orphans()
    _leave_template(descriptor)
    host = Channel(socket.socket(fileno=descriptor))
    settings = host.receive()
    try:
        host.send({"type": "spawned", "pid": os.getpid()})
        front = processes.spawn(lambda: _run_front(host, settings))
        _wait_for_end(front, descriptor)
    finally:
        processes.end_descendants()


def _leave_template(link: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nothing, standard)
    processes.close_descriptors_except([link])
    gc.enable()


def _run_front(host: Channel, settings: Message) -> None:
    try:
        os.environ.clear()
        os.environ.update(settings["env"])
        os.chdir(settings["workspace"])
        front = Front(host, settings)
    except Exception as error:
        host.send({"type": "failed", "reason": str(error)})
        return
    front.serve()


def _wait_for_end(front: int, link: int) -> None:
    child_ended = watch_children()
    events = select.poll()
    events.register(child_ended, select.POLLIN)
    if processes.IS_LINUX:  # Elsewhere the front has to notice the host's end by itself.
        events.register(link, select.POLLRDHUP)
    while not os.waitpid(front, os.WNOHANG)[0]:
        if any(descriptor == link for descriptor, _ in events.poll()):
            return
        os.read(child_ended, 4096)
