"""The real programs of a deployment: SeaweedFS as the S3 server, nginx, and `kernelexec serve`."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from obstore.exceptions import BaseError
from obstore.store import S3Store

from soak.fleet.network import OWN_FOLDER, PATIENCE_SECONDS, PROXY, Host, wait_for_port

BUCKET_NAME, SECRET_KEY, TOKEN = "sessions", "made-up-secret-key", "made-up-token"
S3_PORT, PORT = 8333, 8700
LEDGER = f"{OWN_FOLDER}/ledger"
"""Cells may write here, and no rollback or lost host takes that back."""
_NGINX_CONF = Path(__file__).parents[2] / "deploy" / "nginx.conf"


def s3_environment(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": "made-up-key-id",
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
    }


@contextlib.contextmanager
def s3_server(folder: Path, address: str) -> Iterator[S3Store]:
    """Yields a client once the server stores objects. Until the block ends, the environment leads to the server."""
    folder.mkdir()
    before = dict(os.environ)
    os.environ.update(s3_environment(f"http://{address}:{S3_PORT}"))
    # It gets a /tmp of its own, where its sockets have fixed names.
    script = 'exec 3<"$(command -v weed)" && mount --bind . /tmp && exec /proc/self/fd/3 "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "weed", "server", "-s3", "-dir=/tmp", "-ip=127.0.0.1"]
    command += [f"-s3.ip.bind={address}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=100", "-filer.saveToFilerLimit=4096"]
    try:
        with _running(command, folder / "log") as process:
            wait_for_port(address, S3_PORT, process)
            client, deadline = S3Store(BUCKET_NAME), time.monotonic() + PATIENCE_SECONDS
            while True:  # The first write makes the bucket, and a conditional one waits seconds for the locks.
                with contextlib.suppress(BaseError, OSError):
                    client.put(name := os.urandom(8).hex(), os.urandom(2**16), mode="create")
                    break
                assert time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
            client.delete(name)
            yield client
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def proxy(folder: Path) -> Iterator[str]:
    """Runs nginx with the configuration that we ship, and yields its URL."""
    folder.mkdir()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    (folder / "conf").write_text(re.sub(r"(?m)^http \{", lambda start: start[0] + paths, _NGINX_CONF.read_text()))
    settings = f"daemon off; master_process off; pid {folder}/pid;"
    with _running(["nginx", "-e", "stderr", "-c", f"{folder}/conf", "-g", settings], folder / "log") as process:
        wait_for_port(PROXY, PORT, process)
        yield f"http://{PROXY}:{PORT}"


class Server:
    """`kernelexec serve` on a host."""

    def __init__(self, host: Host, state_dir: str) -> None:
        self.host = host
        self.url = f"http://{host.address}:{PORT}"
        self.log = host.folder / "log"
        self.ledger = host.folder / Path(LEDGER).name
        self.ledger.mkdir(exist_ok=True)
        flags = ["--host", host.address, "--token", TOKEN, "--state-dir", state_dir, "--preload=json"]
        self._command = host.command(sys.executable, "-m", "kernelexec", "serve", *flags, f"--mount={LEDGER}:rw")
        self._launch()

    def wait_until_up(self) -> None:
        wait_for_port(self.host.address, PORT, self._process)

    def start(self) -> None:
        self._launch()
        self.wait_until_up()

    def stop(self) -> None:
        self._process.terminate()
        assert self._process.wait(PATIENCE_SECONDS) == 0, self.log.read_text()[-2000:]

    def kill(self) -> None:
        kill_family(self._process)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _launch(self) -> None:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stderr=log)


@contextlib.contextmanager
def servers(hosts: list[Host], state_dir: str) -> Iterator[list[Server]]:
    with contextlib.ExitStack() as stack:
        started = []
        for host in hosts:
            started.append(server := Server(host, state_dir))
            stack.callback(server.kill)
        for server in started:
            server.wait_until_up()
        yield started


def kill_family(process: subprocess.Popen[bytes]) -> None:
    """As a power cut would: a process and all below it, at once."""
    if process.poll() is None:
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(each)
        process.wait()


@contextlib.contextmanager
def _running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=log.parent)
    try:
        yield process
    finally:
        kill_family(process)
