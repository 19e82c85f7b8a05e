"""`kernelexec serve` as a process: its limits, its logs, and how it stops."""

import os
import re
import socket

import pytest

from kernelexec.cli import main
from kernelexec.servers.listening import listen
from kernelexec.system import native
from servers.serving import new_session, run, running_cell, running_server
from support import HANG, wait_until

pytestmark = pytest.mark.slow


def test_a_full_server_says_when_to_retry():
    flags = ("--max-calls", 1, "--max-sessions-per-token", 2, "--max-timeout", 50)
    with running_server(*flags) as server, server.client() as api:
        assert api.get("/v1/server").json()["limits"]["timeout"] == 50
        first, second = new_session(api), new_session(api)
        refusals = [
            api.post("/v1/sessions"),
            api.get("/v1/sessions/third/files?create=true"),
            api.post(f"{first}/fork"),
        ]
        api.delete(second)
        second = new_session(api)
        with running_cell(api, first, HANG):
            refusals.append(api.post(f"{second}/execute", json={"code": "1", "stream": True}))
            # It is refused before its files are decoded.
            refusals.append(api.post(f"{second}/execute", json={"code": "1", "input_files": {"a": "not base64"}}))
            assert api.post(f"{first}/interrupt").json() == {"interrupted": True}
        assert [(each.status_code, each.headers["Retry-After"]) for each in refusals] == [(429, "2")] * 5


def test_logs_and_metrics_hold_nothing_of_the_clients():
    with running_server(tokens=(), env=os.environ | {"KERNELEXEC_TOKEN": ""}) as server:
        token = re.search(r"Token: (\w+)", "".join(server.log))[1]
        with server.client(token) as api:
            api.post("/v1/sessions/private/execute?create=true", json={"code": "print('private')"}).raise_for_status()
            api.get("/v1/sessions/private/files/content?path=private")
            api.request("PRIVATE", "/private")
            metrics = api.get("/metrics").text
    log = "".join(line for line in server.log if not line.startswith("Token: "))
    assert "native POST /v1/sessions/{session}/execute 200" in log
    assert 'route="/v1/sessions/{session}/execute",status="200"} 1.0' in metrics
    assert not re.search(f"private|{token}", log + metrics, re.IGNORECASE)


def test_sigterm_finishes_or_interrupts_cells_and_sessions_and_keys_come_back(tmp_path):
    state, gate = tmp_path / "state", tmp_path / "gate"
    gate.mkdir()
    until_opened = f"import os, time\nwhile not os.listdir({str(gate)!r}): time.sleep(0.01)\nx = 'quick'"
    once = {"json": {"code": "x = 'slow'"}, "headers": {"Idempotency-Key": "once"}}
    with running_server("--state-dir", state, "--mount", gate, "--grace", 300) as server, server.client() as api:
        quick, slow, unused = new_session(api), new_session(api), new_session(api)
        api.post(f"{slow}/execute", **once).raise_for_status()
        with (
            running_cell(api, slow, HANG, timeout=300) as slow_events,
            running_cell(api, quick, until_opened) as quick_events,
        ):
            server.process.terminate()
            wait_until(lambda: api.get("/health").status_code == 503)
            assert api.post(f"{unused}/execute", json={"code": "1"}).status_code == 503
            (gate / "open").touch()
            assert list(quick_events)[-1]["result"]["status"] == "ok"
            server.process.terminate()
            assert list(slow_events)[-1]["result"]["status"] == "interrupted"
        assert server.process.wait(60) == 0
    with running_server("--state-dir", state, "--grace", 0.1) as server, server.client() as api:
        assert [run(api, each, "x")["output"] for each in (quick, slow)] == ["'quick'\n", "'slow'\n"]
        retry = api.post(f"{slow}/execute", **once)
        assert (retry.status_code, retry.json()["error"]["reason"]) == (410, "reply_dropped")
        api.post(f"{quick}/hibernate").raise_for_status()
        assert [api.get(each).json()["status"] for each in (quick, unused)] == ["saved", "saved"]
        with running_cell(api, slow, HANG) as events:
            server.process.terminate()
            assert list(events)[-1]["result"]["status"] == "interrupted"


@pytest.mark.parametrize(
    ("flags", "cause"), [("--max-calls 0", "max_calls=0"), ("--timeout 400", "above --max-timeout 300")]
)
def test_bad_limits_are_refused(flags, cause, capsys):
    assert main(["serve", "--port", "0", *flags.split()]) != 0
    assert cause in capsys.readouterr().err


def test_a_listener_that_is_about_to_close_takes_no_new_connection_and_keeps_its_own():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()) as earlier:
        native.refuse_new_connections(listener)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(listener.getsockname())
        with listener.accept()[0] as accepted:
            earlier.sendall(b"x")
            assert accepted.recv(1) == b"x"
