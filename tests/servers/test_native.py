"""Our own HTTP API, against a real server."""

import asyncio
import base64
import io
import json
import os
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import Request

from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.targets import Target
from kernelexec.kernel.languages import Language
from kernelexec.remote.http.protocol import segment
from kernelexec.servers.http import connections
from kernelexec.servers.http.native import calls
from kernelexec_kernel import values
from servers.serving import new_session, run, running_cell
from support import HANG

pytestmark = pytest.mark.slow


@pytest.fixture
def url(api):
    session = new_session(api)
    yield session
    api.delete(session)


def fault(response):
    return response.status_code, response.json()["error"]["kind"]


def dump(value):
    file = io.BytesIO()
    values.dump(value, file, allow_pickle=True)
    return file.getvalue()


def new_key():
    return {"Idempotency-Key": uuid.uuid4().hex}


def test_only_health_needs_no_token(native_server, api):
    with native_server.client("wrong") as stranger:
        assert stranger.get("/health").status_code == 200
        for path in ("/metrics", "/v1/openapi.json", "/v1/server", "/v1/sessions"):
            assert (stranger.get(path).status_code, api.get(path).status_code) == (401, 200)


def test_a_token_sees_only_its_own_sessions(native_server, api, url):
    run(api, url, "secret = 1")
    with native_server.client("other-token") as other:
        assert url.split("/")[-1] not in other.get("/v1/sessions").text
        assert (other.get(url).status_code, other.delete(url).status_code) == (404, 404)
        assert other.get(f"{url}/variables?create=true").json() == {"variables": []}
        assert other.delete(url).status_code == 204
    assert run(api, url, "secret")["output"] == "1\n"


@pytest.mark.parametrize(
    "session_id", ["", ".", "..", "a/b", "~x", "%2F ?#", "é😀\0\n", "\ud800", "é" * 16_000], ids=range(9)
)
def test_any_string_is_a_session_id(api, session_id):
    url = f"/v1/sessions/{segment(session_id)}"
    body = {"content": json.dumps({"session_id": session_id}), "headers": {"Content-Type": "application/json"}}
    assert api.get(url).json()["error"]["reason"] == "unknown_session"
    assert fault(api.get(url)) == (404, "SessionNotFoundError")
    assert api.post("/v1/sessions", **body).status_code == 201
    assert fault(api.post("/v1/sessions", **body)) == (409, "SessionExistsError")
    assert api.get(url).json()["session_id"] == session_id
    assert api.delete(url).status_code == 204
    assert api.post(f"{url}/execute", json={"code": "1", "stream": True}).status_code == 404


def test_a_one_off_session_ends_with_its_cell(api):
    body = {"code": "import os\nopen('a').read() + os.environ['B']", "input_files": {"a": "aG\nk="}, "env": {"B": "!"}}
    result = api.post("/v1/execute", json=body).json()
    assert result["output"] == "'hi!'\n"
    assert api.get(f"/v1/sessions/{result['session_id']}").status_code == 404


def test_undo_fork_restart_and_the_accounts(api, url):
    run(api, url, "x = 1")
    run(api, url, "x = 2")
    key = new_key()
    assert [api.post(f"{url}/undo", headers=key).status_code for _ in range(2)] == [204, 204]
    assert fault(api.post(f"{url}/undo")) == (409, "UndoError")
    assert run(api, url, "x = 3; 1 / 0", atomic=True)["state"] == "rolled_back"
    fork = f"/v1/sessions/{api.post(f'{url}/fork').json()['session_id']}"
    assert "x" in api.get(f"{url}/description").json()["text"]
    assert "x = 1" in [cell["source"] for cell in api.get(f"{url}/notebook").json()["cells"]]
    api.post(f"{url}/restart").raise_for_status()
    assert api.get(f"{url}/variables").json() == {"variables": []}
    assert api.get(f"{fork}/variables/x").json() == {"value": 1}


def test_variables_as_json(api, url):
    api.put(f"{url}/variables/rows", json={"value": [{"a": 1}, {"a": None}]}).raise_for_status()
    run(api, url, "import pandas as pd\nframe = pd.DataFrame(rows)\narray = frame.index.to_numpy()\nz = 1j")
    assert api.get(f"{url}/variables/frame").json() == {"value": [{"a": 1}, {"a": None}]}
    assert api.get(f"{url}/variables/array").json() == {"value": [0, 1]}
    assert fault(api.get(f"{url}/variables/z")) == (400, "VariableError")
    missing = api.get(f"{url}/variables/nothing")
    assert fault(missing) == (404, "VariableNotFoundError")
    assert f"Session '{url.split('/')[-1]}'" in missing.text


def test_a_pickle_is_opened_only_in_the_kernel(api, url):
    class WhereOpened:
        def __reduce__(self):
            return os.getcwd, ()

    api.put(f"{url}/values/pair", content=dump((WhereOpened(), {1j}))).raise_for_status()
    where, rest = values.load(io.BytesIO(api.get(f"{url}/values/pair").content))
    assert (f"{where}\n", rest) == (run(api, url, "import os; print(os.getcwd())")["output"], {1j})
    assert where != os.getcwd()
    assert fault(api.put(f"{url}/values/bad", content=b"rubbish")) == (400, "VariableError")


def test_a_seed_is_uploaded_once_and_keeps_the_cells_work(api, url):
    offer = {"digest": "one"}
    refused = api.post(f"{url}/execute", json={"code": "1", "seeds": {"xs": offer}, "stream": True})
    assert (refused.status_code, refused.json()["error"]["missing_seeds"]) == (409, ["xs"])
    run(api, url, "xs.append(2)", seeds={"xs": offer | {"data": base64.b64encode(dump([1])).decode()}})
    assert run(api, url, "xs", seeds={"xs": offer})["output"] == "[1, 2]\n"
    assert run(api, url, "xs", seeds={"xs": offer | {"forced": True}})["output"] == "[1]\n"
    api.post(f"{url}/seeds", json={"seeds": {"xs": {"digest": "two", "json_text": "[5]"}}}).raise_for_status()
    assert run(api, url, "xs")["output"] == "[5]\n"


def test_files_are_raw_bytes(api, url):
    content, where = os.urandom(3 * 2**20 + 1), {"path": "a b/ü?.bin"}
    api.put(f"{url}/files/content", params=where, content=content).raise_for_status()
    assert api.get(f"{url}/files/content", params=where).content == content
    assert [file["path"] for file in api.get(f"{url}/files").json()["files"]] == [where["path"]]
    assert fault(api.get(f"{url}/files/content?path=../x")) == (400, "PathError")
    assert fault(api.get(f"{url}/files/content?path=x")) == (404, "WorkspaceFileNotFoundError")


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"timeout": 301}, "OptionError"),
        ({"timeuot": 1}, "OptionError"),
        ({"input_files": {"a": "not base64"}}, "OptionError"),
        ({"input_files": {"../a": ""}}, "PathError"),
        ({"language": "cobol"}, "UnsupportedLanguageError"),
    ],
)
def test_bad_requests_name_their_error(api, url, fields, kind):
    assert fault(api.post(f"{url}/execute", json={"code": "1", **fields})) == (400, kind)


def test_json_is_understood_without_its_content_type(api):
    assert api.post("/v1/execute", content='{"code": "1"}').json()["output"] == "1\n"
    assert fault(api.post("/v1/execute", content='{"code": ')) == (400, "OptionError")


def test_a_huge_body_is_refused_unread(native_server):
    address = httpx.URL(native_server.url)
    with socket.create_connection((address.host, address.port)) as connection:
        head = f"Host: localhost\r\nAuthorization: Bearer {native_server.token}\r\nContent-Length: {2**30}"
        connection.sendall(f"POST /v1/execute HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_stream_can_be_interrupted(api, url):
    with running_cell(api, url, HANG) as events:
        assert api.post(f"{url}/interrupt").json() == {"interrupted": True}
        assert list(events)[-1]["result"]["status"] == "interrupted"


def test_an_error_after_the_start_ends_the_stream(api, url):
    response = api.post(f"{url}/execute", json={"code": "1", "input_files": {"/etc/passwd": ""}, "stream": True})
    started, error = map(json.loads, response.iter_lines())
    assert (started["type"], error["type"], error["error"]["kind"]) == ("started", "error", "PathError")


def test_leaving_interrupts_the_cell(api, url):
    with running_cell(api, url, HANG, timeout=300):
        pass
    assert run(api, url, "1")["execution_count"] == 2  # The client would give up long before the cell's timeout.


def test_retries_run_the_cell_once(api, url):
    key, body = new_key(), {"code": "import time; time.sleep(0.3); n += 1; n"}
    run(api, url, "n = 0")
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: api.post(f"{url}/execute", json=body, headers=key).json(), range(6))
        assert {reply["output"] for reply in replies} == {"1\n"}
    assert api.post(f"{url}/execute", json={"code": "n"}, headers=key).json()["error"]["reason"] == "key_reused"


def test_a_cell_with_a_key_outlasts_its_client(native_server, api, url):
    key = new_key()
    with running_cell(api, url, HANG, key):
        pass
    call = f"/v1/calls/{key['Idempotency-Key']}"
    assert api.get(call).json() == {"finished": False}
    with native_server.client("other-token") as other:
        assert other.post(f"{call}/interrupt").json()["error"]["reason"] == "unknown_call"
    assert api.post(f"{call}/interrupt").json() == {"interrupted": True}
    body = {"code": f"print('begun', flush=True)\n{HANG}", "stream": True}
    result = json.loads(api.post(f"{url}/execute", json=body, headers=key).text.splitlines()[-1])["result"]
    assert (result["status"], result["execution_count"]) == ("interrupted", 1)
    assert (api.get(call).json(), api.post(f"{call}/interrupt").json()) == ({"finished": True}, {"interrupted": False})


def test_a_request_that_rejoins_begins_nothing(api, url):
    key, body = new_key(), {"code": "n = globals().get('n', 0) + 1; n"}
    again = key | {"Idempotency-Rejoin": "true"}
    assert api.post(f"{url}/execute", json=body, headers=again).json()["error"]["reason"] == "unknown_call"
    assert [api.post(f"{url}/execute", json=body, headers=each).json()["output"] for each in (key, again)] == [
        "1\n"
    ] * 2


def test_a_key_is_free_again_if_nothing_ran(api):
    key, url = new_key(), f"/v1/sessions/{uuid.uuid4().hex}/execute"
    assert api.post(url, json={"code": "1"}, headers=key).status_code == 404
    assert api.post(f"{url}?create=true", json={"code": "1"}, headers=key).status_code == 200


def test_a_client_that_stops_reading_is_dropped_and_its_cell_stopped(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.01)
    call = calls.Call(has_key=False)
    call.execution = Execution(Target("s"), Cell.check("1", Language("python", "python")))
    call.execution.has_started = True

    async def never(*_):
        await asyncio.Event().wait()

    async def stall():
        stream = calls.EventStream(Request({"type": "http"}, never), call, None)
        await stream({}, never, connections.unless_stalled(never))

    with pytest.raises(connections.Stalled):
        asyncio.run(stall())
    assert call.execution.is_cancelled and call.execution.is_abandoned


def test_a_retried_stream_goes_on_after_the_events_that_the_client_has(api):
    url, key = new_session(api), new_key()
    code = "import os, time\nprint('a', flush=True); display('b')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    body = {"code": code, "stream": True}

    def kinds(lines):
        return (json.loads(line)["type"] for line in lines)

    with api.stream("POST", f"{url}/execute", json=body, headers=key) as first:
        assert "display" in kinds(first.iter_lines())
    with api.stream("POST", f"{url}/execute?after=1", json=body, headers=key) as second:
        events = kinds(second.iter_lines())
        assert [next(events), next(events)] == ["started", "display"]
        api.put(f"{url}/files/content?path=go").raise_for_status()
        assert list(events)[-1] == "result"


def test_options_in_a_header_take_effect_before_the_request(api):
    url = new_session(api)
    options = {"Session-Options": json.dumps({"env": {"WHO": "ada"}})}
    assert api.post(f"{url}/execute", json={"code": "!echo $WHO"}, headers=options).json()["output"] == "ada\n"
    for header in ('{"max_memory": 99}', "{", "[1]"):
        refused = api.post(f"{url}/execute", json={"code": "1"}, headers={"Session-Options": header})
        assert (refused.status_code, refused.json()["error"]["reason"]) == (400, "refused_options")
