"""A real `kernelexec serve` process. Import it as `from servers.serving import running_server`."""

import contextlib
import queue
import subprocess
import sys
import threading
from dataclasses import dataclass

import httpx

TOKEN = "test-token"


@dataclass
class Server:
    url: str
    token: str
    process: subprocess.Popen
    log: list[str]
    """The lines of its stderr so far, and all of them once the `with` block has ended."""

    def client(self, token=None):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=100, trust_env=False)


@contextlib.contextmanager
def running_server(*flags, tokens=(TOKEN,), env=None):
    """On a free port of loopback, unless the flags name one. `.token` is the first of `tokens`."""
    command = [sys.executable, "-m", "kernelexec", "serve", "--port", "0", "--grace", "1"]
    command += [*(f"--token={token}" for token in tokens), *map(str, flags)]
    log, urls = [], queue.SimpleQueue()

    def read_log():
        for line in process.stderr:
            log.append(line)
            if line.startswith("Listening on "):
                urls.put(line.split()[-1])
        urls.put(None)

    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=env)
    reader = threading.Thread(target=read_log, daemon=True)
    reader.start()
    try:
        url = urls.get(timeout=100)
        assert url, "".join(log)
        yield Server(url, tokens[0] if tokens else "", process, log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
            reader.join(10)
            print("".join(log[-200:]), file=sys.stderr)  # pytest shows it if the test has failed.
