"""Hosts that each have a network namespace and a folder of their own, joined by a bridge."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

PROXY, BUCKET = "10.77.0.1", "10.77.0.2"
"""Both are addresses of the bridge, outside every host."""
OWN_FOLDER = "/mnt"
PATIENCE_SECONDS = 180
_BRIDGE = "fleet"
_NOBODY = "02:00:00:00:00:99"


def require_no_way_out() -> None:
    """An S3 client or Ray may look for a cloud's metadata address."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not os.environ.get("KERNELEXEC_TEST_ISOLATED"):
        raise RuntimeError("This has to run under scripts/without-network.")


@contextlib.contextmanager
def bridge() -> Iterator[None]:
    require_no_way_out()
    _ip("link", "add", _BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    try:
        for address in (PROXY, BUCKET):
            _ip("address", "add", f"{address}/24", "dev", _BRIDGE)
        _ip("link", "set", _BRIDGE, "up")
        yield
    finally:
        _ip("link", "delete", _BRIDGE)


class Host:
    """It sees its part of `root` at `OWN_FOLDER`, and nothing else of `root`."""

    def __init__(self, number: int, root: Path) -> None:
        self.address = f"10.77.0.{10 + number}"
        self.folder = root / f"host-{number}"
        (self.folder / "tmp").mkdir(parents=True)
        self._link = f"host-{number}"
        script = f'mount --bind "$0" {OWN_FOLDER} && mount -t tmpfs none "$1" && echo && exec cat'
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script, self.folder, root],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout and self._holder.stdout.readline(), "the host's namespaces could not be made"
        _ip("link", "add", self._link, "type", "veth", "peer", "name", "eth0", "netns", str(self._holder.pid))
        _ip("link", "set", self._link, "master", _BRIDGE, "up")
        self._ip("address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            self._ip("link", "set", link, "up")

    def command(self, *words: object) -> list[str]:
        """Returns the command that runs `words` on this host, in the same process."""
        enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--preserve-credentials"]
        return [*enter, "env", f"HOME={OWN_FOLDER}", f"TMPDIR={OWN_FOLDER}/tmp", *map(str, words)]

    @contextlib.contextmanager
    def cut_off(self, *addresses: str) -> Iterator[None]:
        """Sends the host's packets for these addresses to a card that does not exist, so no error comes back."""
        for address in addresses:
            self._ip("neighbour", "replace", address, "lladdr", _NOBODY, "dev", "eth0", "nud", "permanent")
        try:
            yield
        finally:
            for address in addresses:
                self._ip("neighbour", "delete", address, "dev", "eth0")

    def close(self) -> None:
        _ip("link", "delete", self._link)
        self._holder.communicate()

    def _ip(self, *words: str) -> None:
        subprocess.run(self.command("ip", *words), check=True)


def wait_for_port(address: str, port: int, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with contextlib.suppress(OSError), socket.create_connection((address, port), 1):
            return
        assert process.poll() is None and time.monotonic() < deadline, f"{process.args!r} did not start"
        time.sleep(0.05)


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)
