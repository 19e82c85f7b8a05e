"""examples/chat_backend.py, deployed as docs/deploying.md says."""

import base64
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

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


MARKUP = "<img src=x onerror=alert(1)>"
ANALYSIS = f"""import pandas as pd
orders = pd.read_csv('my orders#1.csv')
orders['total'] = pd.to_numeric(orders.total, errors='coerce')
orders.to_csv({MARKUP + "#.csv"!r}, index=False)
print({MARKUP!r})
orders.total.plot()
orders.head(2)"""


@pytest.fixture
def page(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with deployment(tmp_path / "state") as client, sync_playwright() as playwright:
        # No name resolves, so the browser can reach only the server's address.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with playwright.chromium.launch(executable_path=chromium, args=[rules, "--no-proxy-server"]) as browser:
            opened = browser.new_page()
            opened.set_default_timeout(120_000)
            expect.set_options(timeout=120_000)
            opened.goto(f"http://127.0.0.1:{client.base_url.port}/")
            yield opened


def send(page, code):
    count = page.locator("article").count()
    page.get_by_label("Code").fill(code)
    page.get_by_role("button", name="Run").click()
    return page.locator("article").nth(count)


def upload(page, name, text):
    page.get_by_label("Upload").set_input_files({"name": name, "mimeType": "text/csv", "buffer": text.encode()})
    expect(page.get_by_text(f"Uploaded {name}")).to_be_visible()


def test_the_page_in_a_browser_with_markup_in_the_data(page):
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    rows = "".join(f"{2**62 + n},{MARKUP},{n}\n" for n in range(24))
    upload(page, "my orders#1.csv", f"id,{MARKUP},total\n{rows}1,a,{MARKUP}\n")
    turn = send(page, ANALYSIS)
    expect(turn.locator(".finding")).to_contain_text("<img")
    expect(turn.locator(".stdout")).to_have_text(MARKUP)
    expect(turn.locator("td").nth(3)).to_have_text(str(2**62 + 1))
    assert turn.get_by_alt_text("Chart").evaluate("chart => chart.decode().then(() => chart.naturalWidth)") > 100

    table = turn.locator("details", has_text="orders: 25 rows")
    table.locator("summary").click()
    table.get_by_role("button", name="total").click()
    expect(table.locator("[aria-sort=ascending]")).to_have_text("total")
    table.get_by_role("button", name="total").click()
    expect(table.locator("[aria-sort=descending]")).to_have_text("total")
    table.get_by_role("button", name="Next").click()
    expect(table).to_contain_text("Rows 11 to 20 of 25")
    expect(table.locator("tr").nth(1).locator("td")).to_have_text([str(2**62 + 13), MARKUP, "13"])

    with page.expect_download() as download:
        turn.get_by_role("link", name=MARKUP).click()
    assert download.value.path().read_text().count(MARKUP) == 25
    turn.get_by_text("Show the script").click()
    expect(turn.locator(".script")).to_contain_text("pd.read_csv('my orders#1.csv')")

    failed = send(page, f"from IPython.display import HTML; display(HTML({MARKUP!r})); raise KeyError({MARKUP!r})")
    expect(failed.locator(".error")).to_contain_text(f"KeyError: '{MARKUP}'")
    assert page.locator("img").count() == 1

    expect(send(page, UNTIL_GO).locator(".stdout")).to_have_text("begun")
    page.reload()
    expect(page.locator(".stdout")).to_have_text("begun")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".error")).to_contain_text("Interrupted")
    assert faults == []
