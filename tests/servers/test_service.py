"""The service in this process, where a test can choose its executor and shorten its waits."""

import asyncio
import contextlib
import json
import time
import tracemalloc

import httpx
import pytest

from kernelexec import BuiltInCodeExecutor, KernelStartError, RemoteCodeExecutor, StateError
from kernelexec.remote.http import protocol
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.http.downloads import Download
from kernelexec.servers.http.leases import Lease, Leases
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.server import Application
from kernelexec.servers.http.service import Service
from kernelexec.servers.tokens import Tokens
from support import HANG

pytestmark = pytest.mark.anyio

TOKENS = Tokens(["token"])
(SCOPE,) = TOKENS.scopes
ENGINES = "/v1beta1/projects/p/locations/l/reasoningEngines"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def one_kernel():
    with BuiltInCodeExecutor(max_sessions=1, timeout=100) as executor:
        yield executor


@pytest.fixture
def service(one_kernel, tmp_path):
    return Service(one_kernel, TOKENS, tmp_path, Capacity())


@pytest.fixture
async def http(service):
    async with client_of(service) as client:
        yield client


def client_of(service):
    headers = {"Authorization": "Bearer token", "X-API-Key": "token"}
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(Application(service)), base_url="http://ours", headers=headers
    )


async def execute(http, session_id, code, **fields):
    return await http.post(f"/v1/sessions/{session_id}/execute?create=true", json={"code": code, **fields})


async def e2b_sandbox(http):
    """Its id, and the headers of a call to it."""
    made = (await http.post("/sandboxes", json={})).json()
    tokens = {"X-Access-Token": made["envdAccessToken"], "E2B-Traffic-Access-Token": made["trafficAccessToken"]}
    return made["sandboxID"], {"E2b-Sandbox-Id": made["sandboxID"], **tokens}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def all_kernels_busy(service, http):
    body, key = {"code": HANG}, {"Idempotency-Key": "hog"}
    cell = asyncio.create_task(http.post("/v1/sessions/hog/execute?create=true", json=body, headers=key))
    await until(lambda: service.occupancy.sessions)
    try:
        yield
    finally:
        await http.post("/v1/calls/hog/interrupt")
        assert (await cell).json()["status"] == "interrupted"


async def test_every_protocol_says_when_to_retry_while_all_kernels_are_busy(service, http, monkeypatch):
    monkeypatch.setattr("kernelexec.servers.http.service.MAX_WAIT_SECONDS", 0.01)
    _, e2b = await e2b_sandbox(http)
    engine = (await http.post(ENGINES)).json()["response"]["name"]
    vertex = (await http.post(f"/v1beta1/{engine}/sandboxEnvironments")).json()["response"]["name"]
    async with all_kernels_busy(service, http):
        refusals = [
            await execute(http, "late", "1"),
            await execute(http, "late", "1", stream=True),
            await http.get("/v1/sessions/late/variables?create=true"),
            await http.post("/execute", json={"code": "1"}, headers=e2b),
            await http.post(f"/v1beta1/{vertex}:execute"),
        ]
        assert [(each.status_code, each.headers["Retry-After"]) for each in refusals] == [(429, "2")] * 5
        assert (await http.get("/v1/sessions/late/files?create=true")).json() == {"files": []}


async def test_a_waiting_call_gets_the_next_kernel_unless_its_sandbox_has_ended(service, http, monkeypatch):
    monkeypatch.setattr("kernelexec.servers.http.service.MAX_WAIT_SECONDS", 100)
    sandbox, e2b = await e2b_sandbox(http)
    async with all_kernels_busy(service, http):
        patient = asyncio.create_task(execute(http, "patient", "6 * 7"))
        doomed = asyncio.create_task(http.post("/execute", json={"code": "1"}, headers=e2b))
        await until(lambda: service.calls == 3)
        await http.delete(f"/sandboxes/{sandbox}")
    assert ((await patient).json()["output"], (await doomed).status_code) == ("42\n", 404)
    assert (await http.get(f"/v1/sessions/{sandbox}")).status_code == 404


async def test_a_silent_cell_sends_keep_alives(http, monkeypatch):
    monkeypatch.setattr(protocol, "KEEP_ALIVE_SECONDS", 0.001)
    response = await execute(http, "silent", "import time; time.sleep(0.5)", stream=True)
    kinds = [json.loads(line)["type"] for line in response.iter_lines()]
    assert ("keep_alive" in kinds, kinds[-1]) == (True, "result")


async def test_a_download_is_not_held_in_memory(service, http):
    await execute(http, "large", "with open('large', 'wb') as file: file.truncate(64 * 2**20)")
    sizes = []

    async def send(message):
        sizes.append(len(message.get("body", b"")))

    tracemalloc.start()
    try:
        await Download(service, service.handle(SCOPE, "large"), "large")({"type": "http"}, asyncio.Event().wait, send)
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()
    assert sum(sizes) == 64 * 2**20


async def test_a_sandbox_that_could_not_be_deleted_stays_ended_after_a_restart(service, tmp_path, monkeypatch):
    def fail(session_id):
        raise StateError("The disk has gone")

    lease = Lease(kind="sandbox", id="a1", scope=SCOPE, details={"name": "é"})
    service.leases.save(lease)
    assert Leases(tmp_path, 1).of(SCOPE, "sandbox") == [lease]
    monkeypatch.setattr(service.pool, "delete", fail)
    with pytest.raises(StateError):
        await service.end(lease)
    assert service.leases.get("sandbox", "a1") is None
    assert Leases(tmp_path, 1).expired() == [lease]


async def test_a_sandbox_that_could_not_be_paused_goes_on_running(service, http, monkeypatch):
    async def fail(session):
        raise StateError("The disk has gone")

    sandbox, e2b = await e2b_sandbox(http)
    monkeypatch.setattr("kernelexec.api.sessions.AsyncSession.hibernate", fail)
    refused = await http.post(f"/sandboxes/{sandbox}/pause")
    assert (refused.status_code, "disk has gone" in refused.text) == (500, True)
    assert (await http.get("/health", headers=e2b)).status_code == 204
    assert service.leases.get("e2b-sandbox", sandbox).expires < time.time() + 3600


async def test_a_refusal_waits_for_the_rest_of_the_body(http):
    pieces = [b"a", b"b", b"c"]

    async def body():
        while pieces:
            yield pieces.pop()

    reply = await http.post("/v1/sessions", content=body(), headers={"Authorization": "Bearer wrong", "X-API-Key": ""})
    assert (reply.status_code, pieces) == (401, [])


def test_a_kernel_that_fails_is_worth_a_retry():
    refusal = Refusal.of(KernelStartError(f"Session '{SCOPE}:a' has no kernel"), SCOPE)
    assert (refusal.status, refusal.message, refusal.headers) == (
        503,
        "Session 'a' has no kernel",
        {"Retry-After": "2"},
    )


async def test_an_executor_whose_kernels_are_elsewhere(native_server):
    with RemoteCodeExecutor(native_server.url, native_server.token, timeout=70) as executor:
        service = Service(executor, TOKENS, None, Capacity())
        async with client_of(service) as http:
            limits = (await http.get("/v1/server")).json()["limits"]
            assert (limits["timeout"], limits["max_sessions"]) == (70, None)
            seeds = {"n": {"digest": "v1", "json_text": "2"}}
            await execute(http, "far", "open('a', 'w').write('x' * n * 2**20)", seeds=seeds)
            assert (await http.get("/v1/sessions/far/files/content?path=a")).text == "x" * 2 * 2**20
            sandbox, e2b = await e2b_sandbox(http)
            assert '"text": "42"' in (await http.post("/execute", json={"code": "6 * 7"}, headers=e2b)).text
            assert "files are on this server" in (await http.post("/contexts", json={}, headers=e2b)).json()["message"]
            for path in ("/v1/sessions/far", f"/sandboxes/{sandbox}"):
                assert (await http.delete(path)).status_code == 204
