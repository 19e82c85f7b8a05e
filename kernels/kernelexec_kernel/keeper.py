"""The first process of a kernel. It stays outside the sandbox, and outlives the front to end whatever is left.

The host's link is the lifeline: however the host ends, the link closes and the kernel goes with it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator

from kernelexec_kernel import processes
from kernelexec_kernel.front import Front
from kernelexec_kernel.platforms import system
from kernelexec_kernel.sandbox import Confinement, nesting, portable
from kernelexec_kernel.wire import Channel, Message

MakeFront = Callable[[Channel, Message], Front]

_REAPING_SECONDS = 5


def main(descriptor: int, contained_front: MakeFront | None = None) -> None:
    """Runs a kernel's keeper. A container is a sandbox already, and brings a front of its own."""
    os.setsid()
    # A host that runs as a shell's background job ignores SIGQUIT, and a cell's processes would inherit that.
    for number in (signal.SIGCHLD, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # They would also inherit a blocked SIGINT, as in Ray's workers.
    system.set_name("kx-keeper")
    system.adopt_orphans()
    _leave_template(descriptor)
    host = Channel(socket.socket(fileno=descriptor))
    settings = host.receive()
    try:
        host.send({"type": "spawned", "pid": os.getpid()})
        with _reported_to(host):
            isolation = settings.get("sandbox", {}).get("isolation")
            confinement = Confinement(settings["sandbox"]) if isolation in ("namespaces", "landlock") else None
            if isolation == "portable":
                targets = portable.Targets(settings["sandbox"]["probe_folder"])
                front = processes.spawn(lambda: portable.start_front(host, settings, targets))
            else:
                spawn = confinement.spawn_front if confinement else processes.spawn
                front = spawn(lambda: _run_front(host, settings, confinement, contained_front))
        nesting.offer_leases()
        fronts = nesting.Fronts(front)
        duties: dict[int, Callable[[], None]] = {}
        if confinement and (supervisor := confinement.in_keeper(front)):
            duties[supervisor.listener] = supervisor.answer
        if confinement and (requests := confinement.requests):
            spawn_successor = functools.partial(_spawn_successor, host, settings, confinement)
            duties[requests.fileno()] = lambda: fronts.answer(requests, spawn_successor)
        _wait_for_end(fronts, descriptor, duties)
        if nesting.is_leased():
            _outlive_branches(fronts, host)
    finally:
        processes.end_descendants()


def continue_as_front(link: str, handover: str) -> None:
    """Runs the front in a process that the portable sandbox has confined, if the confinement holds."""
    host, settings = portable.take_over(link, handover)
    with _reported_to(host):
        portable.probe(settings["sandbox"])
    _run_front(host, settings, None, None)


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
            confinement.in_front([host.socket.fileno()])
        front = _make_front(host, settings, confinement, contained)
    front.serve()


def _spawn_successor(
    host: Channel, settings: Message, confinement: Confinement, predecessor: int
) -> nesting.NestedFront:
    def run() -> None:
        processes.unwatch_children()
        confinement.in_front([host.socket.fileno(), predecessor])
        front = _make_front(host, settings, confinement, None)
        front.take_over(Channel.on(predecessor))
        front.serve()

    return confinement.spawn_successor(run)


def _make_front(
    host: Channel, settings: Message, confinement: Confinement | None, contained: MakeFront | None
) -> Front:
    os.environ.clear()
    os.environ.update(settings["env"])
    os.chdir(settings["workspace"])
    if contained:
        front = contained(host, settings)
    elif confinement:
        confinement.complete_environment()
        front = Front(host, settings, confinement.in_child, doors=confinement.doors)
    else:
        front = Front(host, settings)
    # A supervised `kill` waits for the keeper, and would fail if a child ended meanwhile.
    signal.siginterrupt(signal.SIGCHLD, False)
    return front


def _outlive_branches(fronts: nesting.Fronts, host: Channel) -> None:
    """Ends all but the former fronts, tells the host that the kernel has ended, and waits for its branches to end."""
    processes.send_signal(fronts.former, signal.SIGCONT)  # They have to reap the others.
    deadline = time.monotonic() + _REAPING_SECONDS
    while (pids := set(processes.descendants(os.getpid())) - set(fronts.former)) and time.monotonic() < deadline:
        processes.send_signal(pids, signal.SIGKILL)
        time.sleep(0.005)
        list(processes.reap())
    with contextlib.suppress(OSError):  # The host may have gone.
        host.socket.shutdown(socket.SHUT_RDWR)
    nesting.wait_for_leases()


def _wait_for_end(fronts: nesting.Fronts, link: int, duties: dict[int, Callable[[], None]]) -> None:
    """Waits for the end of the front or of the link. Meanwhile it does each duty when its descriptor can be read."""
    child_ended = processes.watch_children()
    events = select.poll()
    for descriptor in (child_ended, *duties):
        events.register(descriptor, select.POLLIN)
    system.watch_for_hang_up(events, link)
    ended = dict(processes.reap())
    while fronts.present not in ended:
        for descriptor, event in events.poll():
            if descriptor == link or event != select.POLLIN:
                return
            if descriptor == child_ended:
                os.read(child_ended, 4096)
                ended.update(processes.reap())
            else:
                duties[descriptor]()
