"""Replays what Open WebUI 0.12.4 sends, and reads the replies by its rules."""

import base64
import contextlib
import http.client
import io
import json
import re
import uuid
from html.parser import HTMLParser

import PIL.Image
import pytest

from kernelexec.adapters.tool import NEW_SESSION
from servers.serving import running_server
from support import wait_until

pytestmark = pytest.mark.slow

PICTURE = "import PIL.Image; display(PIL.Image.new('RGB', (30, 20), 'red'))"
DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,([A-Za-z0-9+/]+=*)")


@contextlib.contextmanager
def connect(server, user=None, chat=None, prefix="/open-webui", token=None):
    with server.client(token) as client:
        client.base_url = server.url + prefix
        client.headers.update({name: text for name, text in {"X-User-Id": user, "X-Session-Id": chat}.items() if text})
        yield client


@pytest.fixture
def chat(native_server):
    with connect(native_server, "ann", str(uuid.uuid4())) as client:
        yield client


def run(chat, code, **more):
    return chat.post("/run_code", json={"code": code, **more}).raise_for_status().json()


def upload(chat, name, content, directory="/workspace"):
    return chat.post("/files/upload", params={"directory": directory}, files={"file": (name, content, "text/csv")})


def listed(chat, directory="/workspace/"):
    entries = chat.get("/files/list", params={"directory": directory}).raise_for_status().json()["entries"]
    return {entry["name"]: entry["type"] for entry in entries}


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(page)
    return tags


def test_a_connection_is_verified_and_offers_its_tools(native_server):
    with connect(native_server) as admin:
        assert admin.get("/api/v1/policies").is_success
        assert admin.get("/api/config").json() == {"features": {"terminal": False}}
        policy = admin.put("/api/v1/policies/kernelexec", json={"cpu_limit": "1", "memory_limit": "1Gi"})
        assert policy.status_code == 400 and "Policy ID" in policy.json()["detail"]
        paths = admin.get("/openapi.json").json()["paths"]
    tools = {path: methods["post"] for path, methods in paths.items()}
    assert {path: tool["operationId"] for path, tool in tools.items()} == {
        "/run_code": "run_code",
        "/display_file": "display_file",
    }
    schema = tools["/run_code"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["required"] == ["code"] and "300" in schema["properties"]["timeout"]["description"]
    with connect(native_server, "ann", "chat", token="wrong") as stranger:
        assert {stranger.get(path).status_code for path in ("/api/config", "/openapi.json", "/files/cwd")} == {401}


def test_an_upload_two_turns_and_a_download(chat):
    place = chat.get("/files/cwd").json()
    assert "home" not in place  # Or a cell could write the AGENTS.md that is read as the user's words.
    assert listed(chat, place["cwd"]) == {}
    sent = upload(chat, "sales ü.csv", b"120\n310\n", place["cwd"])
    assert sent.json() == {"path": "/workspace/sales ü.csv", "size": 8}
    run(chat, "total = sum(map(int, open('sales ü.csv')))")
    assert "430" in run(chat, "open('total.txt', 'w').write(str(total)); total", timeout=None)["output"]
    shown = chat.post("/display_file", json={"path": "total.txt", "inline": True}).json()
    assert shown == {"exists": True, "path": "/workspace/total.txt", "size": 3}
    assert chat.get("/files/read", params={"path": shown["path"]}).json()["content"] == "430"
    assert chat.get("/files/view", params={"path": shown["path"]}).content == b"430"


@pytest.mark.parametrize(("ending", "key"), [("", "output"), ("; 1 / 0", "error")])
def test_a_chart_reaches_the_user_and_the_model(chat, ending, key):
    reply = chat.post("/run_code", json={"code": f"print('<b>'); {PICTURE}{ending}"})
    kind = reply.headers["content-type"]
    assert kind.startswith("application/json") and "text/html" in kind
    assert reply.headers["content-disposition"] == "inline"
    page, result = reply.json()
    assert [attributes["src"] for name, attributes in tags_of(page) if name == "img"] == result["images"]
    assert "<b>" in result[key] and "<b>" not in page
    (data,) = (DATA_URL.fullmatch(url)[1] for url in result["images"])
    assert PIL.Image.open(io.BytesIO(base64.b64decode(data))).size == (30, 20)


def test_a_model_that_takes_no_pictures_gets_none(native_server):
    with connect(native_server, "ann", str(uuid.uuid4()), "/open-webui/text-only") as chat:
        page, result = run(chat, PICTURE)
    assert DATA_URL.search(page)
    assert list(result) == ["output"] and "not attached" in result["output"]


def test_output_cannot_pose_as_a_picture(chat):
    chat.post("/files/mkdir", json={"path": "/workspace/begun"})
    output = run(chat, "print('data:image/svg+xml;base64,AAAA', end='')")["output"]
    assert DATA_URL.match(output) and not DATA_URL.fullmatch(output)


def test_no_two_users_chats_or_tokens_share_a_session(native_server):
    name = str(uuid.uuid4())
    with connect(native_server, "a:b", name) as first:
        assert NEW_SESSION in run(first, "secret = open('secret', 'w')")["output"]
        for user, chat, token in [
            ("a:b", f"{name}2", None),
            ("bob", name, None),
            ("a", f"b:{name}", None),
            ("a:b", name, "other-token"),
        ]:
            with connect(native_server, user, chat, token=token) as other:
                assert listed(other) == {}
                assert other.get("/files/view?path=/workspace/secret").status_code == 404
                assert "NameError" in run(other, "secret")["error"]
        assert NEW_SESSION not in run(first, "secret")["output"]


@pytest.mark.parametrize(
    ("user", "name"),
    [(None, "chat"), ("ann", None), ("ann", "temporary:tab"), ("ann", "local:tab"), ("ann", "x" * 201)],
)
def test_a_request_without_a_chat_of_its_own_is_refused(native_server, user, name):
    with connect(native_server, user, name) as chat:
        replies = [chat.post("/run_code", json={"code": "1"}), upload(chat, "a", b"1"), chat.get("/files/view?path=a")]
    assert [reply.status_code for reply in replies] == [400] * 3


def test_the_pane_is_empty_before_a_chat_begins(native_server):
    with connect(native_server, "ann") as pane:
        assert pane.get("/files/list?directory=/workspace/").json() == {"entries": [], "writable": False}


def test_the_other_protocols_are_out_of_a_users_reach(chat):
    for path in ("/v1/sessions", "/metrics", "/sandboxes", "/v1beta1/projects/p/locations/l/reasoningEngines"):
        assert chat.get(path).json() == {"detail": "Not Found"}


def test_a_url_without_the_prefix_exposes_nothing(native_server):
    with connect(native_server, "ann", prefix="") as proxy:
        assert proxy.get("/v1/sessions").is_success  # A gateway may name the user to our own API too.
        proxy.headers["User-Agent"] = "Python/3.12 aiohttp/3.13.2"
        for path in ("/v1/sessions", "/metrics", "/v1beta1/projects/p/locations/l/reasoningEngines", "/files/cwd"):
            refused = proxy.get(path)
            assert refused.status_code == 404 and "end with /open-webui" in refused.json()["detail"]


def test_a_file_never_runs_as_a_page_of_the_site(chat):
    page = '"></iframe><script>alert(origin)</script>'
    for name in ("page.html", "page.svg"):
        upload(chat, name, page.encode()).raise_for_status()
        assert chat.get(f"/files/view?path={name}").headers["content-type"] == "application/octet-stream"
        assert chat.get(f"/files/read?path={name}").headers["content-type"] == "application/json"
        tags = dict(tags_of(chat.get(f"/files/serve/workspace/{name}").text))
        assert list(tags) == ["meta", "style", "iframe"]
        assert tags["iframe"] == {"sandbox": "allow-scripts", "srcdoc": page}
        assert tags["meta"]["content"].startswith("default-src 'none';")


def test_the_pane_manages_files(chat):
    large = bytes(range(256)) * 41_000
    chat.post("/files/mkdir", json={"path": "/workspace/data"}).raise_for_status()
    upload(chat, "large.bin", large, "/workspace/data/").raise_for_status()
    upload(chat, "small.bin", large[:256]).raise_for_status()
    chat.post("/files/move", json={"source": "/workspace/data", "destination": "/workspace/old"}).raise_for_status()
    assert listed(chat) == {"old": "directory", "small.bin": "file"}
    assert chat.get("/files/view?path=/workspace/old/large.bin").content == large
    assert chat.get("/files/read?path=/workspace/old/large.bin").status_code == 413
    assert chat.get("/files/read?path=/workspace/small.bin").headers["content-type"] == "application/octet-stream"
    chat.delete("/files/delete?path=/workspace/old").raise_for_status()
    assert chat.get("/files/list?directory=/workspace/old/").status_code == 404


def test_paths_stay_in_the_workspace(chat, tmp_path):
    (outside := tmp_path / "outside").write_text("private")
    run(chat, f"import os; os.mkdir('folder'); os.symlink({str(outside)!r}, 'link')")
    for path in (str(outside), f"/workspace/..{outside}", "link", "folder", "missing", "a\0b", ""):
        assert chat.post("/display_file", json={"path": path}).json()["exists"] is False
        for route in ("view", "read"):
            assert chat.get(f"/files/{route}", params={"path": path}).is_client_error
    assert upload(chat, "../escaped", b"1").status_code == 400
    assert chat.post("/files/upload?directory=/workspace", data={"file": "text"}).status_code == 400
    assert chat.delete("/files/delete?path=/workspace").is_client_error


def test_a_bad_call_is_explained_to_the_model(chat):
    assert "timeout" in run(chat, "1", timeout=301)["error"]
    assert "code" in chat.post("/run_code", json={}).json()["error"]


def test_stopping_an_answer_interrupts_its_cell(chat):
    run(chat, "kept = 42")
    code = "import time; open('begun', 'w').close(); time.sleep(290)"
    request = json.dumps({"code": code, "timeout": 300})
    headers = {**chat.headers, "Content-Type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection(chat.base_url.host, chat.base_url.port)) as connection:
        connection.request("POST", "/open-webui/run_code", request, headers)
        wait_until(lambda: "begun" in listed(chat))
    assert "42" in run(chat, "kept")["output"]


def test_chats_count_against_the_tokens_sessions():
    with running_server("--max-sessions-per-token", 1) as server, server.client() as api:
        with connect(server, "ann", "first") as first, connect(server, "ann", "second") as second:
            upload(first, "a", b"1").raise_for_status()
            assert upload(second, "a", b"1").status_code == 429
            assert second.post("/files/mkdir", json={"path": "a"}).status_code == 429
            assert second.post("/run_code", json={"code": "1"}).status_code == 429
        assert [each["session_id"] for each in api.get("/v1/sessions").json()["sessions"]] == ["open-webui:ann:first"]


def test_a_server_whose_sessions_share_a_folder_serves_no_chat(tmp_path):
    with running_server("--working-directory", tmp_path) as server, connect(server, "ann", "chat") as chat:
        assert "--working-directory" in upload(chat, "a", b"1").json()["detail"]
