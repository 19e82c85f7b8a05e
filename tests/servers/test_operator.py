"""What an operator allows a server's clients, and what the server records of them."""

import io
import json
import os
from pathlib import Path

import psutil
import pytest

from kernelexec import (
    KernelStartError,
    LimitError,
    Mount,
    OptionError,
    PathError,
    RemoteCodeExecutor,
    Share,
)
from servers.serving import new_session, run, running_server
from support import begun, printed, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator")
    for name in ("users/ada/inner", "users/bob", "public", "private/inner"):
        (folder / name).mkdir(parents=True)
        (folder / name / "name").write_text(name)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = [f"--share=users={folder}/users:rw", f"--share=public={folder}/public", f"--audit-log={folder}/audit"]
    with running_server(*flags, "--max-transfer", 300, "--max-timeout", 100, "--max-memory", 512) as running:
        yield running


@pytest.fixture(scope="module")
def remote(server):
    with RemoteCodeExecutor(server.url, server.token) as executor:
        yield executor


def test_a_client_mounts_only_what_is_shared(remote, server, folder):
    session = remote.session("ada", mounts=[Share(name="users", folder="ada", target="/data", writable=True)])
    assert printed(session, "!cat /data/inner/name; ln -s ../../private /data/link") == "users/ada/inner"
    for share, problem in [
        ({"name": "private"}, "no share 'private'. It has: users, public"),
        ({"name": "public", "writable": True}, "read-only"),
        *(({"name": "users", "folder": each}, "no folder") for each in ("../private", "/etc", "ada/link", "eve")),
    ]:
        with pytest.raises(OptionError, match=problem) as raised:
            remote.session("eve", mounts=[Share(target="/data", **share)]).run("1")
        assert str(folder) not in str(raised.value)
    with pytest.raises(OptionError, match="cannot name a path"):
        remote.session("eve", mounts=[Mount(path=folder)])
    with server.client() as client:
        reply = client.post(f"{new_session(client)}/configure", json={"options": {"mounts": [{"path": str(folder)}]}})
        assert reply.status_code == 400 and "cannot name a path" in reply.text


def test_a_saved_session_loses_what_the_server_no_longer_allows(folder, tmp_path):
    state = [f"--state-dir={tmp_path}", "--allow-host=localhost:1", f"--share=users={folder}/users:rw"]
    mounts = [{"name": "users", "folder": "bob", "target": "/kept"}, {"name": "public", "target": "/gone"}]
    options = {"mounts": mounts, "network": ["localhost:1", "localhost:2"], "timeout": 200, "max_memory": 900}
    wider = [f"--share=public={folder}/public", "--allow-host=localhost:2", "--max-session-memory=900"]
    with running_server(*state, *wider) as earlier, earlier.client() as client:
        session = new_session(client)
        client.post(f"{session}/configure", json={"options": options}).raise_for_status()
    with running_server(*state, "--max-timeout=100", "--max-memory=512") as later, later.client() as client:
        code = "import os; print(os.path.exists('/kept/name'), os.path.exists('/gone/name'))"
        assert run(client, session, code)["output"] == "True False\n"
    (saved,) = (json.loads(file.read_text()) for file in tmp_path.glob("sessions/*/options.json"))
    assert (saved["network"], saved["timeout"], saved["max_memory"]) == (["localhost:1"], 100, 512)


def test_a_link_that_takes_a_mounts_place_is_not_followed(remote, folder):
    (folder / "users/cy/inner").mkdir(parents=True)
    remote.session("cy", mounts=[Share(name="users", folder="cy/inner", target="/data", writable=True)]).run("1")
    os.rename(folder / "users/cy", folder / "users/moved")
    (folder / "users/cy").symlink_to(folder / "private")
    with pytest.raises((OptionError, PathError)):  # A request that carries the mount again is refused for that.
        remote.session("cy").read_file("/data/name")
    with pytest.raises((OptionError, KernelStartError), match=r"[Ll]ink"):
        remote.session("cy").restart()


def test_a_client_stays_within_the_limits(remote):
    for call in (
        lambda: remote.session("large", max_memory=513).run("1"),
        lambda: remote.session("slow", timeout=101).run("1"),
        lambda: remote.session("greedy").submit("1", timeout=101),
        lambda: remote.session("greedy").command("true", timeout=101),
    ):
        with pytest.raises(OptionError, match="this server allows up to"):
            call()


def test_files_beyond_a_requests_limit_stream_up_to_the_operators(remote, server):
    def pieces(megabytes):
        return (bytes(2**20) for _ in range(megabytes))

    session, process = remote.session("files"), psutil.Process(server.process.pid)
    session.command("truncate -s 301M huge")
    before = process.memory_info().rss
    with server.client() as client:
        url = "/v1/sessions/files/files/content"
        assert client.put(url, params={"path": "big"}, content=pieces(200)).status_code == 204
        assert client.put(url, params={"path": "big"}, content=pieces(302)).status_code == 413
        with client.stream("GET", url, params={"path": "big"}) as response:
            assert sum(map(len, response.iter_bytes())) == 200 * 2**20
    status = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    assert int(status["VmHWM"].split()[0]) * 1024 - before < 100 * 2**20
    session.write_file("bytes", bytes(160 * 2**20))
    assert session.file_info("bytes").size == 160 * 2**20
    for call in (lambda: session.read_file("huge"), lambda: session.download_file("huge", io.BytesIO())):
        with pytest.raises(LimitError, match="300 MB"):
            call()


def test_the_audit_log_and_the_metrics_have_each_cell(remote, server, folder):
    def events():
        lines = map(json.loads, (folder / "audit").read_text().splitlines())
        return [each for each in lines if each["session_id"] == "line\nbreak"]

    session = remote.session("line\nbreak")
    session.submit("import os; os._exit(1)").wait()
    session.write_file("a", "1")
    started, cell, file = events()
    assert (started["change"], cell["status"], file["path"]) == ("started", "crashed", "a")
    assert cell["usage"]["cpu_seconds"] >= 0 and server.token not in json.dumps(cell)
    with server.client() as client:
        assert 'kernelexec_cells_total{state="rolled_back",status="crashed"} 1.0' in client.get("/metrics").text


def test_a_job_counts_as_a_call_and_is_waited_for_at_a_shutdown(tmp_path):
    flags = ["--max-calls", 1, "--grace", 60, "--working-directory", tmp_path]
    with running_server(*flags) as server, server.client() as client:
        with RemoteCodeExecutor(server.url, server.token, retry_timeout=0) as remote:
            job = begun(remote.session("s"), "open('done', 'w').close()")
            with pytest.raises(LimitError, match="busy"):
                remote.session("s").submit("1")
            server.process.terminate()
            wait_until(lambda: client.get("/health").status_code == 503)
            assert job.wait(0) is None
        (tmp_path / "go").touch()
        assert server.process.wait(60) == 0 and (tmp_path / "done").exists()


def test_a_retried_stream_repeats_a_tool_call_that_is_still_unanswered(server):
    def first_call():
        with client.stream("POST", "/v1/execute", json=body, headers={"Idempotency-Key": "tool"}) as response:
            return next(
                event["call"] for event in map(json.loads, response.iter_lines()) if event["type"] == "tool_call"
            )

    body = {"code": "ask(1)", "tools": [{"name": "ask"}], "stream": True}
    with server.client() as client:
        assert client.post("/v1/execute", json=body).status_code == 400
        call = first_call()
        assert first_call() == call
        raised = {"name": "Busy", "base": "open", "message": "later"}
        assert (
            client.post("/v1/calls/tool/answer", json={"number": call["number"], "raised": raised}).status_code == 204
        )
        *_, last = client.post("/v1/execute", json=body, headers={"Idempotency-Key": "tool"}).text.splitlines()
    assert json.loads(last)["result"]["error"]["name"] == "Busy"
