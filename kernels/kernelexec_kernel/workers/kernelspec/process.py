"""Launches a kernelspec's process, and sees to it that it never outlives the bridge."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

from kernelexec_kernel import processes
from kernelexec_kernel.workers.kernelspec import ipython
from kernelexec_kernel.workers.kernelspec.specs import StartError

# A socket's whole path has to fit in about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 80


class _OneSpec(KernelSpecManager):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        self._spec = spec

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        return self._spec


class KernelProcess:
    def __init__(self, spec: KernelSpec, scratch: str | None) -> None:
        """`scratch` is a folder that the host removes, which covers a session that is killed while it starts."""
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
        """As a shell reports it, or None while the kernel runs."""
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    def address(self, channel: str) -> str:
        return f"ipc://{self._manager.ip}-{getattr(self._manager, f'{channel}_port')}"

    def remove_files(self) -> None:
        """Connected sockets need no path. Removing them early leaves nothing behind, however the session ends."""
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
    processes.set_name("kx-watchdog")
    processes.close_descriptors_except([lifeline])
    with open(lifeline, "rb") as pipe, contextlib.suppress(ValueError):
        kernel = int(pipe.read())
        processes.send_signal([*processes.descendants(kernel), -kernel], signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
