"""examples/chat_backend.py, deployed as docs/deploying.md says."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from servers.serving import running_server
from support import UNTIL_GO

pytestmark = pytest.mark.slow

ROWS = 3_000_000
PLOT = "import pandas as pd\ndf = pd.read_csv('in/data.csv')\nprint(len(df))\ndf.head(9).plot();"


@contextlib.contextmanager
def deployment(state_dir):
    with (
        running_server("--state-dir", state_dir, "--max-timeout", 900) as server,
        socket.create_server(("127.0.0.1", 0)) as port,
    ):
        command = [sys.executable, "-m", "uvicorn", "chat_backend:app", "--workers", "2", "--fd", str(port.fileno())]
        command += ["--app-dir", Path(__file__).parents[2] / "examples", "--timeout-worker-healthcheck", "60"]
        env = os.environ | {"KERNELEXEC_URL": server.url, "KERNELEXEC_TOKEN": server.token}
        with subprocess.Popen(command, env=env, pass_fds=[port.fileno()], stderr=subprocess.PIPE, text=True) as web:
            try:
                ready = (line for line in web.stderr if "startup complete" in line)
                assert next(ready) and next(ready)
                # Each request has a connection of its own, so that either worker may get it.
                url, limits = (
                    f"http://127.0.0.1:{port.getsockname()[1]}/chats/42",
                    httpx.Limits(max_keepalive_connections=0),
                )
                with httpx.Client(base_url=url, limits=limits, timeout=60, trust_env=False) as browser:
                    yield browser
            finally:
                web.terminate()


def start(browser, code):
    return browser.post("/runs", json={"code": code}).raise_for_status().json()["id"]


def events(browser, run, after=0):
    with browser.stream("GET", f"/runs/{run}/events", headers={"Last-Event-ID": str(after)}) as response:
        lines = response.raise_for_status().iter_lines()
        yield from (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))


def test_a_chat_from_upload_to_restart(tmp_path):
    with deployment(tmp_path) as browser:
        browser.put("/files/in/data.csv", content=iter([b"a,b\n", b"1,2\n" * ROWS])).raise_for_status()
        *streamed, ending = events(browser, start(browser, PLOT))
        assert "".join(event.get("text", "") for event in streamed) == f"{ROWS}\n"
        assert base64.b64decode(streamed[-1]["display"]["data"]["image/png"]).startswith(b"\x89PNG")
        assert ending["result"]["usage"]["cpu_seconds"] > 0

        run = start(browser, UNTIL_GO + "df.to_csv('out.csv', index=False); print('saved')")
        with contextlib.closing(events(browser, run)) as before_reload:
            seen = next(before_reload)["text"]
        assert all(browser.get("/runs").json() == [run] for _ in range(12))
        browser.put("/files/go").raise_for_status()
        *rest, ending = events(browser, run, after=1)
        assert seen + "".join(event["text"] for event in rest) == ending["result"]["output"] == "begun\nsaved\n"
        assert len(browser.get("/files/out.csv").content) == 4 + 4 * ROWS
        assert browser.get("/files/missing").status_code == 404

        run = start(browser, "print('again', flush=True)\ntime.sleep(600)")
        following = events(browser, run)
        next(following)
        assert browser.post(f"/runs/{run}/stop").json() is True
        assert list(following)[-1]["result"]["status"] == "interrupted"

    with deployment(tmp_path) as browser:
        assert browser.get(f"/runs/{run}/events").status_code == 404
        *_, ending = events(browser, start(browser, "len(df), os.path.exists('out.csv')"))
        assert ending["result"]["output"] == f"({ROWS}, True)\n"
