"""Launches a kernelspec's process, and sees to it that it never outlives the bridge."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.workers.kernelspec import ipython

# A socket's whole path has to fit in about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 80


class StartError(Exception):
    """A kernel could not be started."""


def load_spec(argument: str, exposed: Sequence[str]) -> KernelSpec:
    """Returns the kernelspec that a worker's argument names.

    `exposed` is what a sandbox shows of the host. It has the specs from the host's home and JUPYTER_PATH.
    """
    if argument.startswith("["):
        folder, program = json.loads(argument)
        spec = _read(folder)
        spec.argv[0] = program
        return spec
    manager = KernelSpecManager()
    folders = manager.find_kernel_specs()
    for path in exposed:
        if os.path.basename(os.path.dirname(path)) == "kernels" and os.path.isfile(os.path.join(path, "kernel.json")):
            folders[os.path.basename(path).lower()] = path
    if argument.lower() not in folders:
        installed = ", ".join(sorted(folders)) or "none"
        raise StartError(f"No Jupyter kernel is named {argument!r}. Installed: {installed}.")
    folder = folders[argument.lower()]
    # With no spec of its own, an installed ipykernel is listed by a folder that has only its logos.
    return _read(folder) if os.path.exists(os.path.join(folder, "kernel.json")) else manager.get_kernel_spec(argument)


def _read(folder: str) -> KernelSpec:
    path = os.path.join(folder, "kernel.json")
    try:
        with open(path, "rb") as file:  # As bytes, so that JSON's own reader deals with a byte order mark.
            return KernelSpec(resource_dir=folder, **json.load(file))
    except Exception as error:
        raise StartError(f"The kernelspec {path} could not be read: {error}") from error


class _OneSpec(KernelSpecManager):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        self._spec = spec

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        return self._spec


class KernelProcess:
    def __init__(self, spec: KernelSpec, scratch: str | None) -> None:
        """Starts a kernelspec's process.

        `scratch` is a folder that the host removes, which covers a session that is killed while it starts.
        """
        name = os.path.basename(spec.resource_dir) or "python3"
        self._folder = _private_folder(scratch)
        lifeline = _start_watchdog(self._folder)
        try:
            self._manager = KernelManager(
                kernel_name=name,
                kernel_spec_manager=_OneSpec(spec),
                transport="ipc",
                ip=os.path.join(self._folder, "s"),
                connection_file=os.path.join(self._folder, "connection.json"),
            )
            # The kernel shares descriptors 1 and 2, so the front reads what it writes there.
            self._manager.start_kernel(stdin=subprocess.DEVNULL, env={**os.environ, **ipython.configure(self._folder)})
            provisioner: Any = self._manager.provisioner
            self._process: subprocess.Popen[bytes] = provisioner.process
        except Exception as error:
            raise StartError(f"The Jupyter kernel {name!r} could not be launched: {error}") from error
        os.write(lifeline, str(self._process.pid).encode())
        self.session = self._manager.session
        self.session.digest_history_size = 0  # It grows to megabytes, and nobody else can connect.
        self.takes_signals = spec.interrupt_mode == "signal"

    @property
    def exit_code(self) -> int | None:
        """Returns the exit code as a shell reports it, or None while the kernel runs."""
        code = self._process.poll()
        return None if code is None else processes.exit_code(code)

    def address(self, channel: str) -> str:
        return f"ipc://{self._manager.ip}-{getattr(self._manager, f'{channel}_port')}"

    def remove_files(self) -> None:
        """Removes the files that connected sockets no longer need, so that none is left however the session ends."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def send_interrupt(self) -> None:
        processes.send_signal([-self._process.pid], signal.SIGINT)


def _private_folder(scratch: str | None) -> str:
    tempfile.tempdir = None  # The template's choice may not be this session's.
    for parent in (scratch, os.path.realpath(tempfile.gettempdir())):
        if parent and len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_FOLDER and os.access(parent, os.W_OK):
            return tempfile.mkdtemp(prefix="kx-", dir=parent)
    return tempfile.mkdtemp(prefix="kx-", dir="/tmp")


def _start_watchdog(folder: str) -> int:
    """Returns a pipe that takes the kernel's pid. It closes when the bridge ends, even by SIGKILL."""
    reader, writer = os.pipe()
    processes.spawn(lambda: _watch(reader, folder))
    os.close(reader)
    return writer


def _watch(lifeline: int, folder: str) -> None:
    os.setsid()  # The bridge may be killed along with its whole group.
    system.set_name("kx-watchdog")
    processes.close_descriptors_except([lifeline])
    with open(lifeline, "rb") as pipe, contextlib.suppress(ValueError):
        kernel = int(pipe.read())
        processes.send_signal([*processes.descendants(kernel), -kernel], signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
