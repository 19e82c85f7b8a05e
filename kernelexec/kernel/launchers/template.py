"""The host's handle on a warm template process."""

import asyncio
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path

import kernelexec_kernel
from kernelexec import background
from kernelexec.errors import KernelStartError
from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Channel, ProtocolError

ENTRY_POINT = Path(kernelexec_kernel.__file__).with_name("__main__.py")


class Template:
    def __init__(self, python: str, env: Mapping[str, str], folder: Path, worker: str) -> None:
        self.was_ready = False
        self._python = python
        self._log = folder / "stderr.log"
        self._settled = asyncio.Event()
        ours, theirs = background.lifeline()
        try:
            with theirs, self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [python, "-u", ENTRY_POINT, str(theirs.fileno())],
                    env={**env, "IPYTHONDIR": str(folder / "ipython")},
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C in the host's terminal is the host's to handle.
                )
                self._channel = Channel(ours)
                self._channel.send({"type": "prepare", "worker": worker})
        except OSError as error:
            ours.close()
            raise KernelStartError(f"The interpreter {python} could not be started: {error}") from error
        asyncio.get_running_loop().add_reader(ours, self._read)

    @property
    def is_alive(self) -> bool:
        return self._channel.socket.fileno() != -1

    def fork(self) -> socket.socket:
        """Returns a link to a new kernel. If the template has died, the link is simply closed."""
        ours, theirs = background.lifeline()
        with theirs:
            try:
                self._channel.send({"type": "fork"}, [theirs.fileno()])
            except OSError:
                self._disconnect()
        return ours

    async def wait_until_warm(self) -> None:
        await self._settled.wait()
        if not self.was_ready:
            raise await self.failure()

    async def failure(self) -> KernelStartError:
        await self.close()
        stderr = shorten(self._log.read_text(errors="replace"), 4000).strip()
        stderr = (
            f"Its stderr:\n{stderr}"
            if stderr
            else "It exited before it was ready, and printed nothing. Run `kernelexec doctor`."
        )
        advice = ""
        if "No module named" in stderr:
            advice = f"\nA kernel's interpreter needs ipykernel: {self._python} -m pip install ipykernel"
        return KernelStartError(f"The kernel could not be started with {self._python}. {stderr}{advice}")

    async def close(self) -> None:
        self._disconnect()
        self._process.kill()
        await background.offload(self._process.wait)

    def _read(self) -> None:
        try:
            for message in self._channel.read():
                self.was_ready = True
                if message["type"] == "warm":
                    self._settled.set()
        except (EOFError, ProtocolError):
            self._disconnect()

    def _disconnect(self) -> None:
        if self.is_alive:
            asyncio.get_running_loop().remove_reader(self._channel.socket)
            self._channel.close()
        self._settled.set()
