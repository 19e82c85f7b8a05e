"""The sandbox for systems other than Linux. Seatbelt confines the kernel on macOS, and nono on Linux, for tests.

The front takes three steps, each a program of its own. `start_front` runs in the kernel's interpreter, which knows the
files that it needs. `confine` runs in the host's, which has nono. The kernel's then starts again inside the sandbox,
with none of nono's libraries loaded, and calls `probe` before it serves anything.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import NoReturn

import kernelexec_kernel
from kernelexec_kernel.sandbox import confinement, nono, seatbelt, view
from kernelexec_kernel.wire import Channel, Message

_ENTRY_POINT = os.path.join(os.path.dirname(kernelexec_kernel.__file__), "__main__.py")
_LONGEST_SOCKET_PATH = 100
_CONFINER = seatbelt if os.uname().sysname == "Darwin" else nono
_DEVICES = (*view.DEVICES, "/dev/ptmx", "/dev/pts", "/dev/dtracehelper", "/dev/autofs_nowait")


class Targets:
    """What a confined front must fail to reach. The keeper makes them, outside the sandbox."""

    def __init__(self, folder: str) -> None:
        self._listeners = [socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)]
        self.described: Message = {"file": os.path.join(folder, "file"), "pid": os.getpid()}
        self.described["port"] = self._listeners[0].getsockname()[1]
        with open(self.described["file"], "w") as file:
            file.write("This is outside the sandbox.")
        if len(os.fsencode(path := os.path.join(folder, "s"))) <= _LONGEST_SOCKET_PATH:
            self._listeners[1].bind(path)
            self._listeners[1].listen()
            self.described["socket"] = path
        self.described["has_name_server"] = os.path.exists(seatbelt.NAME_SERVER)


def start_front(host: Channel, settings: Message, targets: Targets) -> None:
    """Adds what this interpreter needs to the settings, and goes on in the host's interpreter."""
    os.setsid()
    sandbox = settings["sandbox"]
    system = [each.target for each in view.system(sandbox["configuration"], network=sandbox["network"])]
    # A framework build keeps its library and its real program beside these folders.
    system += [os.path.join(sys.base_prefix, name) for name in ("Python", "Python3", "Resources")]
    system += _CONFINER.READABLE
    sandbox.update(system=system, targets=targets.described, python=sys.executable)
    _hand_over(host, settings, [sandbox["host_python"], _ENTRY_POINT, "confine"])


def confine(link: str, handover: str) -> None:
    """Confines this process for good, and goes on in the kernel's interpreter."""
    host, settings = take_over(link, handover)
    sandbox = settings["sandbox"]
    try:
        tempfile.tempdir = settings["env"]["TMPDIR"]
        _apply(sandbox)
        confinement.set_resource_limits(sandbox)
        os.chdir(settings["workspace"])
        _hand_over(host, settings, [sandbox["python"], "-u", _ENTRY_POINT, "front"], settings["env"])
    except Exception as error:
        host.send({"type": "failed", "reason": f"the sandbox could not be applied: {error}"})


def take_over(link: str, handover: str) -> tuple[Channel, Message]:
    """Returns the host's link and the settings, from the descriptors that the last step has left open."""
    os.set_inheritable(int(link), False)
    with open(int(handover), "rb") as file:
        return Channel.on(int(link)), json.load(file)


def probe(sandbox: Message) -> None:
    """Raises `OSError` unless the sandbox refuses each attempt on the keeper's targets."""
    targets = sandbox["targets"]

    def connect(family: int, address: str | tuple[str, int]) -> None:
        with socket.socket(family) as client:
            client.settimeout(5)
            client.connect(address)

    attempts: dict[str, Callable[[], object]] = {
        "reading a file outside the workspace": lambda: open(targets["file"]).close(),
        "writing outside the workspace": lambda: open(targets["file"] + ".new", "w").close(),
        "signalling another process": lambda: os.kill(targets["pid"], signal.SIGURG),  # It does nothing by default.
    }
    if not sandbox["network"]:
        attempts["connecting to a loopback port"] = lambda: connect(socket.AF_INET, ("127.0.0.1", targets["port"]))
        if targets["has_name_server"]:
            attempts["connecting to the name server"] = lambda: connect(socket.AF_UNIX, seatbelt.NAME_SERVER)
    if "socket" in targets:
        attempts["connecting to a Unix socket"] = lambda: connect(socket.AF_UNIX, targets["socket"])
    if allowed := [action for action, attempt in attempts.items() if not _is_refused(attempt)]:
        raise OSError(f"the sandbox did not refuse {' or '.join(allowed)}, so no code will be run")


def _is_refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _apply(sandbox: Message) -> None:
    grants = [(path, False) for path in sandbox["system"]] + [(path, True) for path in _DEVICES]
    grants += [(source, is_writable) for source, _, is_writable in sandbox["exposures"]]
    grants = [(path, is_writable) for path, is_writable in grants if os.access(path, os.F_OK)]
    _CONFINER.apply(grants, network=sandbox["network"])


def _hand_over(host: Channel, settings: Message, command: list[str], env: dict[str, str] | None = None) -> NoReturn:
    """Replaces this program. The settings go in a file with no name, since other users can read a command line."""
    with tempfile.TemporaryFile(dir=settings["env"]["TMPDIR"]) as file:
        file.write(json.dumps(settings).encode())
        file.seek(0)
        descriptors = [host.socket.fileno(), file.fileno()]
        for each in descriptors:
            os.set_inheritable(each, True)
        os.execve(command[0], [*command, *map(str, descriptors)], os.environ if env is None else env)
