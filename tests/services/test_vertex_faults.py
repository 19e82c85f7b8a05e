"""The Vertex AI executor, through a proxy that gives our server the real service's delays and failures."""

import http.server
import json
import re
import threading

import pytest
from google.oauth2.credentials import Credentials

from kernelexec import KernelError, KernelStartError, VertexAiCodeExecutor
from kernelexec.remote.vendors import vertex
from servers.serving import running_server

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

CREATIONS = {"engine": r"POST .*/reasoningEngines", "sandbox": r"POST .*/sandboxEnvironments"}
POLL = r"GET .*/operations/\d+"
FIND = r"GET .*/sandboxEnvironments/\d+"
EXECUTE = r"POST .*:execute"


class Proxy(http.server.BaseHTTPRequestHandler):
    """Each fault is a pattern and an answer: a status to fail with, or fields to change in the server's reply."""

    def answer(self):
        request = f"{self.command} {self.path}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        faults = self.server.faults
        fault = next((each for each in faults if re.fullmatch(each[0], request)), None)
        if fault:
            faults.remove(fault)
        change = fault[1] if fault else {}
        if isinstance(change, int):
            status, reply = change, {"error": {"code": change, "message": "not now"}} if change >= 400 else {}
        else:
            response = self.server.upstream.request(self.command, self.path, content=body)
            status, reply = response.status_code, response.json() | change
        self.server.seen.append((request, reply))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def upstream():
    with running_server() as server, server.client() as client:
        yield client


@pytest.fixture
def proxy(upstream, monkeypatch):
    monkeypatch.setattr(vertex, "_POLL_SECONDS", 0.01)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.upstream, server.faults, server.seen = upstream, [], []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def session(proxy):
    options = {
        "credentials": Credentials(token="dummy"),
        "http_options": {"base_url": f"http://127.0.0.1:{proxy.server_port}"},
    }
    with VertexAiCodeExecutor("p", "us-central1", **options) as executor:
        yield executor.session("s")


UNFINISHED = {"done": False, "response": None}


def exists(proxy, kind):
    (name,) = (reply["name"] for request, reply in proxy.seen if re.fullmatch(CREATIONS[kind], request))
    return proxy.upstream.get(f"/v1beta1/{name.partition('/operations/')[0]}").status_code != 404


@pytest.mark.parametrize("kind", CREATIONS)
def test_a_busy_service_does_not_fail_the_start(proxy, session, kind):
    proxy.faults += [(CREATIONS[kind], 503), (CREATIONS[kind], UNFINISHED), (POLL, 503), (POLL, UNFINISHED)]
    assert session.run("6 * 7").output == "42\n"
    assert not proxy.faults


@pytest.mark.parametrize("kind", CREATIONS)
def test_a_failed_operation_gives_its_cause_and_leaves_nothing(proxy, session, kind):
    failed = {"response": None, "error": {"code": 8, "message": "out of quota"}}
    proxy.faults += [(CREATIONS[kind], UNFINISHED), (POLL, failed)]
    with pytest.raises(KernelStartError, match="out of quota"):
        session.run("1")
    assert not exists(proxy, kind)
    assert session.run("1").output == "1\n"


@pytest.mark.parametrize("kind", CREATIONS)
def test_an_operation_that_never_ends_is_given_up(proxy, session, kind, monkeypatch):
    monkeypatch.setattr(vertex, "OPERATION_SECONDS", 0.2)
    proxy.faults += [(CREATIONS[kind], UNFINISHED), *[(POLL, UNFINISHED)] * 100]
    with pytest.raises(KernelStartError, match=r"within 0\.2 s"):
        session.run("1")
    assert not exists(proxy, kind)


def test_a_paused_sandbox_is_resumed_with_its_state(proxy, session):
    session.run("kept = 42")
    states = [(FIND, {"state": f"STATE_{each}"}) for each in ("PAUSING", "PAUSED", "PAUSED", "RESUMING")]
    proxy.faults += [(EXECUTE, 400), *states, (r"POST .*:resume", 200)]
    result = session.run("kept")
    assert (result.output, result.state, proxy.faults) == ("42\n", "kept", [])


def test_a_stopping_sandbox_is_replaced(proxy, session):
    session.run("kept = 42")
    proxy.faults += [(EXECUTE, 400), (FIND, {"state": "STATE_STOPPING"})]
    result = session.run("'kept' in dir()")
    assert (result.output, result.state) == ("False\n", "lost")


@pytest.mark.parametrize("status", [400, 503])
def test_code_is_not_sent_again_to_a_running_sandbox(proxy, session, status):
    session.run("1")
    proxy.faults += [(EXECUTE, status)]
    with pytest.raises(KernelError, match="not now"):
        session.run("1")
