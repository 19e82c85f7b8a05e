"""`RemoteCodeExecutor` against a real server process."""

import asyncio
import contextlib
import select
import socket
import socketserver
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import nbformat
import pandas as pd
import pytest

import kernelexec
from kernelexec import CodeExecutorContext, RemoteCodeExecutor
from servers.serving import running_server
from support import run_manuals_example

pytestmark = pytest.mark.slow

WAIT = "print('begun', flush=True)\nimport time; time.sleep(90)"
COUNT = "n = globals().get('n', 0) + 1; print(n)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server("--state-dir", tmp_path_factory.mktemp("state")) as running:
        yield running


@pytest.fixture(scope="module")
def executor(server):
    with RemoteCodeExecutor(server.url + "/", server.token + "\r\n", timeout=100, env={"A": "1", "B": "1"}) as opened:
        yield opened


@pytest.fixture
def session(executor):
    session = executor.session(uuid.uuid4().hex)
    yield session
    executor.manager.delete(session.session_id)


def ids(executor):
    return {info.session_id for info in executor.manager.sessions()}


def test_the_session_api(executor, session):
    events = list(session.stream("import os; x = 1; print(os.environ['A'], os.environ['B']); x", env={"B": "2"}))
    assert [event.type for event in events][-2:] == ["display", "result"]
    assert "".join(event.text for event in events if event.type == "stdout") == "1 2\n"
    frame = pd.DataFrame({"day": pd.to_datetime(["2024-01-01"]), "n": [3]})
    session.set_variable("frame", frame)
    pd.testing.assert_frame_equal(session.get_variable("frame"), frame)
    session.write_file("a b/é?&#%.txt", "text")
    assert session.run("x = 2; print(open('in.txt').read())", input_files={"in.txt": b"in"}).output == "in\n"
    session.undo()
    assert session.get_variable("x") == 1
    assert "frame" in [each.name for each in session.variables()]
    assert "frame" in session.describe()
    nbformat.validate(session.to_notebook())
    fork = session.fork("a/../fork ✓\ud800")
    assert fork.session_id in ids(executor)
    fork.hibernate()
    assert (fork.run("x").output.strip(), fork.read_file("a b/é?&#%.txt")) == ("1", b"text")
    assert [executor.manager.delete(fork.session_id) for _ in range(2)] == [True, False]
    session.restart()
    assert session.get_variable("x", None) is None
    assert "a b/é?&#%.txt" in [file.path for file in session.list_files()]


def test_checkpoints_and_many_forks(session):
    session.run("lazy = (n for n in range(9)); import random")
    assert session.checkpoint("a/b ✓").execution_count == 1
    session.run("next(lazy)")
    forks = session.fork_many([f"{session.session_id} {number}" for number in range(2)], at="a/b ✓", reseed=True)
    session.restore("a/b ✓")
    outputs = [each.run("print(next(lazy), random.random())").output.split() for each in (session, *forks)]
    assert [len(set(column)) for column in zip(*outputs, strict=True)] == [1, 3]
    session.drop_checkpoint(session.checkpoints()[0].name)
    with pytest.raises(kernelexec.CheckpointError, match="It has none"):
        session.restore("a/b ✓")


def test_one_error_catches_whatever_is_missing(session):
    for call in (session.read_file, session.get_variable, session.restore, session.job, session.process):
        with pytest.raises(kernelexec.NotFoundError, match="nothing"):
            call("nothing")


def test_errors_are_those_of_a_local_executor(executor, session):
    for kind, call in [
        (kernelexec.VariableNotFoundError, lambda: session.get_variable("nothing")),
        (kernelexec.VariableError, lambda: session.set_variable("lock", threading.Lock())),
        (kernelexec.WorkspaceFileNotFoundError, lambda: session.read_file("nothing")),
        (kernelexec.PathError, lambda: session.write_file("../out", "")),
        (kernelexec.WorkspaceError, lambda: session.run("1", input_files={"a": 1})),
        (kernelexec.UndoError, session.undo),
        (kernelexec.SessionExistsError, lambda: session.fork(session.session_id)),
        (kernelexec.UnsupportedLanguageError, lambda: session.run("1", "cobol")),
        (kernelexec.OptionError, lambda: session.run("1", timeout=1e6)),
        (kernelexec.LimitError, lambda: session.run("1", input_files={"large": bytes(120 * 2**20)})),
        (
            kernelexec.UnsupportedError,
            lambda: executor.execute("1", context=CodeExecutorContext(working_directory=".")),
        ),
    ]:
        with pytest.raises(kernelexec.KernelExecError) as caught:
            call()
        assert type(caught.value) is kind


def test_reading_does_not_create_a_session(executor, session):
    with pytest.raises(kernelexec.errors.WorkspaceFileNotFoundError):
        session.read_file("a.txt")
    assert (session.list_files(), session.variables(), session.get_variable("x", 7)) == ([], [], 7)
    assert session.session_id not in ids(executor)


def test_a_new_session_reads_the_servers_working_directory(tmp_path):
    (tmp_path / "a.txt").write_text("here")
    with running_server("--working-directory", tmp_path) as server, RemoteCodeExecutor(server.url, server.token) as it:
        assert it.session("new").read_file("a.txt") == b"here"


def test_hibernating_says_what_stays_behind(session):
    session.run("lazy = (n for n in [1])")
    assert "`lazy`" in session.hibernate()[0]


def test_a_seed_is_sent_when_it_is_new_changed_or_forced(executor, session):
    def run(seed):
        context = CodeExecutorContext(session.session_id, {"x": seed, "double": lambda x: 2 * x})
        return context, executor.execute("x += 1; print(double(x))", context=context)["output"]

    assert [run(seed)[1] for seed in (1, 1, 10)] == ["4\n", "6\n", "22\n"]
    context = run(10)[0]
    context.set_variable("x", 5)
    context.set_variable("x", 10)
    assert context.get_variable("x") == 10


def test_closing_leaves_named_sessions_and_no_one_off(server, executor, session):
    before = ids(executor)
    with RemoteCodeExecutor(server.url, server.token) as other:
        assert other.execute("print(1)")["output"] == "1\n"
        other.session(session.session_id).run("x = 7")
        events = other.session(session.session_id).stream(WAIT)
        next(events)
    assert list(events)[-1].result.status == "interrupted"
    assert ids(executor) == before | {session.session_id}
    assert session.get_variable("x") == 7


def test_interrupts_and_cancellation(server, executor, session):
    assert not session.interrupt()
    with RemoteCodeExecutor(server.url, server.token) as other:
        for interrupter in (session, other.session(session.session_id)):
            events = session.stream(WAIT)
            next(events)
            assert interrupter.interrupt()
            assert list(events)[-1].result.status == "interrupted"

    async def cancel():
        begun, twin = asyncio.Event(), executor.async_session(session.session_id)
        running = asyncio.create_task(twin.run(WAIT + "; late = 1", on_stdout=lambda _: begun.set()))
        await begun.wait()
        waiting = asyncio.create_task(twin.run("late = 2"))
        await asyncio.sleep(0)
        waiting.cancel()
        running.cancel()
        await asyncio.wait([running, waiting])

    asyncio.run(cancel())
    assert session.get_variable("late", None) is None


def test_sessions_run_in_parallel(executor):
    together = threading.Barrier(3)

    def run(number):
        session = executor.session(f"parallel-{number}")
        events = session.stream(f"print({number}, end=''); {WAIT}")
        next(events)
        together.wait(80)
        session.interrupt()
        output = list(events)[-1].result.stdout
        executor.manager.delete(session.session_id)
        return output[0]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3))) == ["0", "1", "2"]


@contextlib.contextmanager
def dropping_proxy(server):
    """Cuts the connection that carries the first result."""
    cuts = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as far:
                while True:
                    source = select.select([far, self.request], [], [])[0][0]
                    if not (data := source.recv(2**16)):
                        return None
                    if b'{"type":"result"' in data and not cuts:
                        return cuts.append(data)
                    (self.request if source is far else far).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", cuts
        finally:
            proxy.shutdown()


def test_a_cell_runs_once_when_its_reply_is_lost(server, session):
    with dropping_proxy(server) as (url, cuts), RemoteCodeExecutor(url, server.token) as remote:
        assert [remote.session(session.session_id).run(COUNT).output for _ in range(2)] == ["1\n", "2\n"]
    assert len(cuts) == 1


def test_a_wrong_token_or_path_is_named(server):
    with RemoteCodeExecutor(server.url, "wrong") as remote, pytest.raises(kernelexec.OptionError, match="token"):
        remote.execute("1")
    with RemoteCodeExecutor(server.url + "/v1", server.token) as remote:  # noqa: SIM117
        with pytest.raises(kernelexec.KernelError, match="not the URL of a kernelexec server"):
            remote.execute("1")


def test_the_environment_names_the_server(server, monkeypatch):
    monkeypatch.setenv("SANDBOX_ENV", "remote")
    for name, value in (("KERNELEXEC_URL", server.url), ("KERNELEXEC_TOKEN", server.token)):
        monkeypatch.delenv("KERNELEXEC_TOKEN", raising=False)
        monkeypatch.delenv(name, raising=False)
        with pytest.raises(kernelexec.OptionError, match=name):
            kernelexec.executor_from_env()
        monkeypatch.setenv(name, value)
    with kernelexec.executor_from_env(timeout=7) as remote:
        assert remote.is_supported_language("SQL")
        assert not remote.is_supported_language("cobol")
        description = kernelexec.CodeTool(remote).description
        assert "7 seconds" in description
        assert "Memory is limited to" in description


def test_the_manuals_example(server, capsys):
    run_manuals_example("deploying.md", {"http://127.0.0.1:8700": server.url, "the server's token": server.token})
    assert capsys.readouterr().out == "7\n\n"
