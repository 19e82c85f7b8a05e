"""The HTTP service on loopback: a small call, and many clients at once."""

import contextlib
import http.client
import json
import os
import secrets
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.calls import small_calls
from benchmarks.engines import NewSession, Outcome, Run, stock
from benchmarks.measuring import expect, milliseconds, settle
from benchmarks.report import print_table

CLIENTS = 100
CALLS_EACH = 5


def main() -> None:
    with stock() as plain, _served("--undo-depth", "0") as without_undo, _served() as default:
        engines = {"stock": plain, "HTTP, no undo": without_undo, "HTTP, default": default}
        runs = {name: new_session() for name, new_session in engines.items()}
        for run in runs.values():
            run("1")
        settle()
        columns = small_calls(runs)
        crowd = f"{CLIENTS} clients at once, each with a new session and {CALLS_EACH} checked calls (ms)"
        columns["HTTP, default"][crowd] = milliseconds(lambda: _crowd(default))
    print_table("Service", columns)


def _crowd(new_session: NewSession) -> None:
    def client(number: int) -> None:
        run = new_session()
        run(f"mine = {number}")
        for call in range(CALLS_EACH):
            expect(run(f"print(mine, {call})").text, f"{number} {call}")

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


@contextlib.contextmanager
def _served(*flags: str) -> Iterator[NewSession]:
    def new_session() -> Run:
        connection = cleanup.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)))
        path = f"/v1/sessions/{uuid.uuid4().hex}/execute?create=true"

        headers = {"Authorization": f"Bearer {token}"}

        def run(code: str) -> Outcome:
            connection.request("POST", path, json.dumps({"code": code}).encode(), headers)
            result = json.load(connection.getresponse())
            if result.get("status") != "ok":
                raise RuntimeError(result)
            return Outcome(result["output"].strip(), len(result["images"]))

        return run

    with serving(*flags) as (port, token, _), contextlib.ExitStack() as cleanup:
        yield new_session


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[tuple[int, str, int]]:
    """Runs a server, and yields its port, its token and its pid."""
    token = secrets.token_hex()
    command = [sys.executable, "-m", "kernelexec", "serve", "--port", "0", *flags]
    with contextlib.ExitStack() as cleanup:
        server = subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | {"KERNELEXEC_TOKEN": token})
        cleanup.callback(server.wait)
        cleanup.callback(server.terminate)
        assert server.stderr
        port = int(next(line for line in server.stderr if line.startswith(b"Listening")).rpartition(b":")[2])
        threading.Thread(target=server.stderr.read, daemon=True).start()
        yield port, token, server.pid
