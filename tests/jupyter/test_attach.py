import contextlib
import json
import stat
import subprocess
import sys

import pytest
import zmq
from jupyter_client import BlockingKernelClient
from jupyter_client.session import Session as Codec

from kernelexec import BuiltInCodeExecutor, OptionError
from kernelexec.jupyter import JupyterServer
from support import told

pytestmark = pytest.mark.slow

WAIT = {"reply": True, "timeout": 60}


@contextlib.contextmanager
def attach(server):
    client = BlockingKernelClient(connection_file=str(server.connection_file))
    client.load_connection_file()
    client.start_channels(hb=False)
    try:
        assert client.get_iopub_msg(timeout=60)["msg_type"] == "iopub_welcome"
        yield client
    finally:
        client.stop_channels()


@pytest.fixture(scope="module")
def executor():
    """One kind is enough: the gateway is on the host, and asks the same of every kernel."""
    with BuiltInCodeExecutor(timeout=100) as opened:
        yield opened


@pytest.fixture
def server(session):
    with JupyterServer(session) as opened:
        yield opened


@pytest.fixture
def client(server):
    with attach(server) as attached:
        yield attached


def run(client, code, **options):
    published = []
    reply = client.execute_interactive(code, output_hook=published.append, timeout=60, allow_stdin=False, **options)
    return reply["content"], [(message["msg_type"], message["content"]) for message in published]


def control(client, kind):
    client.control_channel.send(client.session.msg(kind, {}))
    return client.get_control_msg(timeout=60)["content"]


def test_variables_are_shared_both_ways(session, server, client):
    session.run("x = 20")
    reply, published = run(client, "y = x + 1\ny * 2")
    assert (reply["status"], reply["execution_count"]) == ("ok", 2)
    assert [kind for kind, _ in published] == ["status", "execute_input", "execute_result", "status"]
    assert published[2][1] == {"data": {"text/plain": "42"}, "metadata": {}, "execution_count": 2}
    assert session.get_variable("y") == 21
    with attach(server) as second:
        assert run(second, "print(y)")[1][2] == ("stream", {"name": "stdout", "text": "21\n"})


def test_a_silent_cell_runs_unseen_and_uncounted(session, client):
    reply, published = run(client, "x = 1; print(x); x", silent=True, user_expressions={"a": "x"})
    assert [kind for kind, _ in published] == ["status", "status"]
    assert reply["user_expressions"]["a"]["ename"] == "UnsupportedError"
    assert (session.get_variable("x"), run(client, "x")[0]["execution_count"]) == (1, 1)


@pytest.mark.parametrize(("stop", "status"), [(True, "aborted"), (False, "ok")])
def test_stop_on_error(session, client, stop, status):
    client.execute("import time\nwhile True: time.sleep(0.01)", stop_on_error=stop)
    client.execute("queued = True")
    while client.get_iopub_msg(timeout=60)["msg_type"] != "execute_input":
        pass
    assert control(client, "interrupt_request") == {"status": "ok"}
    assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    assert client.get_shell_msg(timeout=60)["content"]["status"] == status
    assert session.get_variable("queued", False) is not stop
    assert run(client, "1")[0]["status"] == "ok"


def test_control_and_heartbeat_answer_while_a_cell_runs(client, start_loop):
    start_loop(client)
    assert control(client, "kernel_info_request")["implementation"] == "kernelexec"
    with zmq.Context() as context, context.socket(zmq.REQ) as heart:
        heart.rcvtimeo = 60_000
        heart.connect(f"ipc://{client.ip}-{client.hb_port}")
        heart.send(b"ping")
        assert heart.recv() == b"ping"


def test_history(session, client):
    def history(kind, **query):
        return [entry[1:] for entry in client.history(hist_access_type=kind, **query, **WAIT)["content"]["history"]]

    session.run("a = 1")
    for code in ("b = 2", "a = 1"):
        run(client, code)
        run(client, "hidden = 1", silent=True)
    assert history("range") == history("tail", n=9) == [[1, "a = 1"], [2, "b = 2"], [3, "a = 1"]]
    assert history("range", start=2, stop=3) == history("search", pattern="b*") == [[2, "b = 2"]]
    assert history("tail", n=1) == history("search", pattern="a*", unique=True) == [[3, "a = 1"]]
    assert history("tail", n=1, output=True) == [[3, ["a = 1", None]]]
    assert history("range", session=-1) == history("tail", n=0) == []


@pytest.mark.parametrize(("argument", "text"), [("", ""), ("0", "0"), ("3", "3")])
def test_sys_exit_stops_a_notebook_as_it_does_with_ipykernel(session, client, argument, text):
    reply, _ = run(client, f"import sys\nsys.exit({argument})")
    assert (reply["status"], reply["ename"], reply["evalue"]) == ("error", "SystemExit", text)
    assert run(client, "1")[0]["status"] == "ok"
    assert session.run("sys.exit(0)").status == "ok"


def test_editor_requests(session, client):
    session.run("def frobnicate():\n    'Twiddles.'")
    completion = client.complete("1 + frob", **WAIT)["content"]
    assert (completion["matches"], completion["cursor_start"], completion["cursor_end"]) == (["frobnicate"], 4, 8)
    assert "Twiddles." in client.inspect("frobnicate", **WAIT)["content"]["data"]["text/plain"]
    assert client.inspect("absent", **WAIT)["content"]["found"] is False
    assert client.comm_info(**WAIT)["content"]["comms"] == {}
    client.is_complete("if x:")
    assert client.get_shell_msg(timeout=60)["content"] == {"status": "incomplete", "indent": "    "}


def test_a_client_cannot_end_the_session(session, client):
    session.run("x = 1")
    assert client.shutdown(**WAIT)["content"]["status"] == "ok"
    assert run(client, "x += 1")[0]["status"] == "ok"
    assert session.get_variable("x") == 2


def test_client_and_owner_both_hear_of_a_rollback(session, client):
    reply, published = run(client, "import os; os._exit(3)")
    assert reply["ename"] == "Crash"
    assert any(each.get("name") == "stderr" and "rolled back" in each["text"] for _, each in published)
    assert "stream" not in dict(run(client, "1")[1])
    assert told(session.run("1"), "earlier_rollback")


def test_bad_messages_do_no_harm(session, client):
    socket = client.shell_channel.socket
    for frames in ([b"junk"], [b"<IDS|MSG>"], [b"<IDS|MSG>", b"", b"{", b"", b"", b""]):
        socket.send_multipart(frames)
    for key in (b"", b"wrong"):
        Codec(key=key).send(socket, "execute_request", {"code": "forged = True"})
    client.session.send(socket, "execute_request", b"[]")
    client.session.send(socket, "execute_request", {"code": 5})
    assert "Invalid code" in client.get_shell_msg(timeout=60)["content"]["evalue"]
    assert run(client, "1")[0]["status"] == "ok"
    assert session.get_variable("forged", None) is None


def test_a_closed_session_is_reported(session, client):
    session.close()
    assert run(client, "1")[0]["ename"] == "ClosedError"


def test_closing_stops_the_attached_cell(session, server, client, start_loop):
    start_loop(client)
    server.close()
    assert session.run("1 + 1").output.strip() == "2"


def test_the_folder_is_private_and_the_key_fresh(session, server):
    assert stat.S_IMODE(server.connection_file.parent.stat().st_mode) == 0o700
    with JupyterServer(session) as other:
        assert len({json.loads(each.connection_file.read_text())["key"] for each in (server, other)}) == 2


def test_only_a_session_can_be_served():
    with pytest.raises(OptionError, match="should be a Session"):
        JupyterServer("analysis")


def test_import_is_on_demand_and_closing_leaves_nothing():
    program = """
import sys, threading, psutil, kernelexec
assert "kernelexec.jupyter" not in sys.modules
from kernelexec.jupyter import JupyterServer
held = lambda: (psutil.Process().num_fds(), len(threading.enumerate()))
with kernelexec.UnsafeLocalCodeExecutor() as executor:
    executor.manager.warm_up()
    before = held()
    with JupyterServer(executor.session("a")) as server:
        assert held() != before
    assert held() == before and not server.connection_file.parent.exists()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_client_waits_for_the_owners_cell_and_cannot_interrupt_it(session, client):
    code = "import os, time\nprint('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    session.run("pass")
    signal_file = session._handle.owner.pool.find(session.session_id).files.layout.workspace / "go"
    with contextlib.closing(session.stream(code)) as events:
        next(events)
        client.execute("ran = True")
        assert client.get_iopub_msg(timeout=60)["content"] == {"execution_state": "busy"}
        control(client, "interrupt_request")
        signal_file.touch()
        assert list(events)[-1].result.status == "ok"
    assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    assert session.get_variable("ran", False) is False


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("!false", "ok"),
        ("%%bash\nfalse", "error"),
        ("print('\\ud800'); raise ValueError('\\ud800')", "error"),
        ("display({'text/plain': 'x', 'text/html': '\\ud800'}, raw=True)", "ok"),
        ("display({'application/json': {'a': float('nan')}}, raw=True)", "ok"),
    ],
)
def test_awkward_cells_get_their_verdict(client, code, status):
    assert run(client, code)[0]["status"] == status


def test_a_client_that_pauses_misses_nothing(client):
    code = "shown = display(0, display_id=True)\nfor n in range(3000): shown.update(n)"
    client.execute(code, **WAIT)
    updates = 0
    while (message := client.get_iopub_msg(timeout=60))["content"].get("execution_state") != "idle":
        updates += message["msg_type"] == "update_display_data"
    assert updates == 3000
