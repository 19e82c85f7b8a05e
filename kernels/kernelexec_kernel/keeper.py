"""The first process of a kernel. It stays outside the sandbox, and outlives the front to end whatever is left.

The host's link is the lifeline: however the host ends, the link closes and the kernel goes with it.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
from collections.abc import Callable, Iterator

from kernelexec_kernel import processes
from kernelexec_kernel.front import Front
from kernelexec_kernel.sandbox import Confinement, Supervisor
from kernelexec_kernel.wire import Channel, Message

MakeFront = Callable[[Channel, Message], Front]


def main(descriptor: int, contained_front: MakeFront | None = None) -> None:
    """Runs a kernel's keeper. A container is a sandbox already, and brings a front of its own."""
    os.setsid()
    # A host that runs as a shell's background job ignores SIGQUIT, and a cell's processes would inherit that.
    for number in (signal.SIGCHLD, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    processes.set_name("kx-keeper")
    processes.adopt_orphans()
    _leave_template(descriptor)
    host = Channel(socket.socket(fileno=descriptor))
    settings = host.receive()
    try:
        host.send({"type": "spawned", "pid": os.getpid()})
        with _reported_to(host):
            confinement = Confinement(settings["sandbox"]) if "sandbox" in settings and not contained_front else None
            if confinement:
                confinement.in_keeper_before_fork()
            front = processes.spawn(lambda: _run_front(host, settings, confinement, contained_front))
        _wait_for_end(front, descriptor, confinement.in_keeper(front) if confinement else None)
    finally:
        processes.end_descendants()


@contextlib.contextmanager
def _reported_to(host: Channel) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        host.send({"type": "failed", "reason": str(error)})
        raise


def _leave_template(link: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nothing, standard)
    processes.close_descriptors_except([link])
    gc.enable()


def _run_front(host: Channel, settings: Message, confinement: Confinement | None, contained: MakeFront | None) -> None:
    with _reported_to(host):
        if confinement:
            confinement.in_front()
        os.environ.clear()
        os.environ.update(settings["env"])
        os.chdir(settings["workspace"])
        if contained:
            front = contained(host, settings)
        else:
            front = Front(host, settings, confinement.in_worker if confinement else lambda: None)
    # A supervised `kill` waits for the keeper, and would fail if a child ended meanwhile.
    signal.siginterrupt(signal.SIGCHLD, False)
    front.serve()


def _wait_for_end(front: int, link: int, supervisor: Supervisor | None) -> None:
    child_ended = processes.watch_children()
    events = select.poll()
    events.register(child_ended, select.POLLIN)
    if processes.IS_LINUX:  # Elsewhere the front has to notice the host's end by itself.
        events.register(link, select.POLLRDHUP)
    if supervisor:
        events.register(supervisor.listener, select.POLLIN)
    while not os.waitpid(front, os.WNOHANG)[0]:
        for descriptor, event in events.poll():
            if descriptor == link or event != select.POLLIN:
                return
            if descriptor == child_ended:
                os.read(child_ended, 4096)
            elif supervisor:
                supervisor.answer()
