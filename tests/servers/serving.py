"""A real `kernelexec serve` process. Import it as `from servers.serving import running_server`."""

import contextlib
import json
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
    command += [] if "--kernel" in flags else ["--preload=json"]  # The default modules take seconds.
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


def new_session(client):
    """The URL of a new session in our own API."""
    return f"/v1/sessions/{client.post('/v1/sessions').raise_for_status().json()['session_id']}"


def run(client, session, code, **fields):
    return client.post(f"{session}/execute", json={"code": code, **fields}).raise_for_status().json()


@contextlib.contextmanager
def running_cell(client, session, code, headers=None, **fields):
    """Enters once the cell has begun, and gives the rest of its events. Leaving drops the connection."""
    body = {"code": f"print('begun', flush=True)\n{code}", "stream": True, **fields}
    with client.stream("POST", f"{session}/execute", json=body, headers=headers) as response:
        events = map(json.loads, response.raise_for_status().iter_lines())
        next(event for event in events if event["type"] == "stdout")
        yield events
