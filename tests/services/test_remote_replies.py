"""`RemoteCodeExecutor` against a stub that is busy, broken or hostile."""

import contextlib
import http.server
import io
import json
import socket
import threading

import pytest

from kernelexec import (
    KernelError,
    KernelExecError,
    LimitError,
    OptionError,
    RemoteCodeExecutor,
    UnsupportedError,
    VariableError,
)
from kernelexec.remote.http import protocol, replies
from kernelexec_kernel import values

pytestmark = pytest.mark.slow

LIMITS = dict.fromkeys(protocol.ServerLimits.model_fields, 10_000)
INFO = {
    "version": "1",
    "protocol": protocol.PROTOCOL,
    "languages": ["python"],
    "limits": LIMITS,
    "network": False,
    "durable": False,
}


def reply(body=b"", status=200, kind="application/json", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode() + b"\n"

    def send(handler):
        handler.send_response(status)
        for name, value in {"Content_Type": kind, **headers}.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        with contextlib.suppress(ConnectionError):
            handler.wfile.write(body)

    return send


def fault(status, kind, reason=None, **headers):
    return reply({"error": {"kind": kind, "message": "Because.", "reason": reason}}, status, **headers)


def result(**fields):
    return reply({"type": "result", "result": fields}, kind=protocol.NDJSON)


def stall(handler):
    handler.server.ended.wait()


def drop(handler):
    pass


@contextlib.contextmanager
def stub(*script, greeting=reply(INFO), **options):  # noqa: B008
    """Answers with each reply in turn, and then goes on with the last. Yields an executor and the routes asked."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            if self.path.partition("?")[0] in ("/v1/server", "/health"):
                return greeting(self)
            asked.append(
                self.path.partition("?")[0].split("/")[2] + " again" * (protocol.REJOIN_HEADER in self.headers)
            )
            return script[min(len(asked), len(script)) - 1](self)

        do_GET = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with RemoteCodeExecutor(f"http://127.0.0.1:{server.server_port}", "token", **options) as executor:
                yield executor, asked
        finally:
            server.ended.set()
            server.shutdown()


def test_a_busy_server_is_tried_again_for_a_time():
    busy = fault(429, "LimitError", Retry_After="0")
    with stub(busy, fault(503, "KernelExecError", Retry_After="0"), result(output="1")) as (executor, asked):
        assert executor.execute("1")["output"] == "1"
        assert asked == ["execute"] * 3
    with stub(busy, retry_timeout=0.2) as (executor, _), pytest.raises(LimitError, match=r"Because.*0\.2 s"):
        executor.execute("1")


@pytest.mark.parametrize("loss", [drop, reply(b"", kind=protocol.NDJSON), reply(b"", 502)])
def test_a_cell_is_not_sent_again_to_a_server_that_has_forgotten_it(loss):
    with stub(loss, fault(404, "KernelExecError", "unknown_call")) as (executor, asked):
        with pytest.raises(KernelError, match="was not run again"):
            executor.execute("1")
        assert asked == ["execute", "execute again"]


def test_a_session_that_another_server_has_is_waited_for():
    in_use = {"kind": "SessionInUseError", "message": "Because."}
    streamed = reply({"type": "error", "error": in_use}, kind=protocol.NDJSON)
    with stub(drop, streamed, reply({"error": in_use}, 409), result(output="1")) as (executor, asked):
        assert executor.execute("1")["output"] == "1"
        assert asked == ["execute", "execute again", "execute", "execute"]


def test_a_stopping_server_is_waited_for_past_the_retry_timeout():
    stopping = fault(503, "KernelExecError", "stopping", Retry_After="0")
    with stub(*[stopping] * 4, result(output="1"), retry_timeout=0.01) as (executor, _):
        assert executor.execute("1")["output"] == "1"
    with stub(stopping, retry_timeout=0) as (executor, _), pytest.raises(KernelError, match="takes no calls"):
        executor.execute("1")


def test_a_stall_is_an_error():
    def greeting(handler):
        (reply(INFO) if handler.path == "/v1/server" else stall)(handler)

    with (
        stub(stall, greeting=greeting, reply_timeout=1) as (executor, _),
        pytest.raises(KernelError, match="reply_timeout"),
    ):
        executor.execute("1")


def test_a_server_that_is_still_starting_is_waited_for():
    probed = threading.Event()

    def greeting(handler):
        probed.set() if handler.path == "/health" else probed.wait()
        reply(INFO)(handler)

    with stub(result(output="1"), greeting=greeting, reply_timeout=1) as (executor, _):
        assert executor.execute("1")["output"] == "1"


def test_an_absent_server_is_an_error():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        executor = RemoteCodeExecutor(f"http://127.0.0.1:{unheard.getsockname()[1]}", "token")
        with executor, pytest.raises(KernelError, match="cannot be reached"):
            executor.execute("1")


@pytest.mark.parametrize(
    ("greeting", "message"),
    [
        (reply(b"<html>", kind="text/html"), "not the URL"),
        (reply({"other": 1}), "not the URL"),
        (reply(b"", 404), "not the URL"),
        (lambda handler: handler.wfile.write(b"SSH-2.0\r\n\r\n"), "not the URL"),
        (reply(b"", 307, Location="/elsewhere"), "Redirects are not followed"),
        (stall, "reply_timeout"),
    ],
)
def test_no_code_goes_to_another_kind_of_server(greeting, message):
    with stub(drop, greeting=greeting, reply_timeout=1 if greeting is stall else 30) as (executor, asked):
        with pytest.raises(KernelExecError, match=message):
            executor.execute("1")
        assert asked == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (result(status="fine"), "status"),
        (result(files=[{"path": "../a", "change": "created", "size": 0, "mime_type": "", "data": ""}]), "workspace"),
        (result(displays=[{"data": {"a": json.loads("[" * 300 + "]" * 300)}}]), "too deeply"),
        (reply(b"[" * 100_000 + b"\n", kind=protocol.NDJSON), "not valid JSON"),
        (reply(b"[]," * 2_000_000, kind=protocol.NDJSON), "values"),
        (reply(b" " * 2**24, kind=protocol.NDJSON), "larger than"),
        (reply(kind=protocol.NDJSON, Content_Length=str(2**40)), "larger than"),
        (reply(kind=protocol.NDJSON, Content_Encoding="gzip"), "compressed"),
    ],
)
def test_a_malformed_reply_is_refused(answer, message, monkeypatch):
    monkeypatch.setattr(replies, "MAX_REPLY_BYTES", 2**23)
    with stub(answer) as (executor, asked):
        with pytest.raises(KernelError, match=f"broke the protocol.*{message}"):
            executor.execute("1")
        assert asked == ["execute"]


@pytest.mark.parametrize("name", ["SystemExit", "__builtins__", "os.system"])
def test_an_unknown_error_name_is_the_base_class(name):
    with stub(fault(400, name)) as (executor, _), pytest.raises(KernelExecError) as caught:
        executor.execute("1")
    assert type(caught.value) is KernelExecError


def test_a_pickle_is_not_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    file = io.BytesIO()
    values.dump(Trap(), file, allow_pickle=True)
    with stub(reply(file.getvalue(), kind=protocol.BINARY)) as (executor, _), pytest.raises(VariableError):
        executor.session("a").get_variable("x")
    assert not (tmp_path / "opened").exists()


def test_an_interrupt_does_not_wait_behind_many_cells():
    count = 110  # Above the connections that httpx allows by default.
    arrived, stopped = threading.Semaphore(0), threading.Event()

    def hold(handler):
        if "interrupt" in handler.path:
            stopped.set()
            return reply({"interrupted": True})(handler)
        arrived.release()
        stopped.wait(60)
        return result(output=str(stopped.is_set()))(handler)

    with stub(hold) as (executor, _):
        outputs, threads = [], []
        for number in range(count):
            run = executor.session(str(number)).run
            threads.append(threading.Thread(target=lambda run=run: outputs.append(run("1").output)))
            threads[-1].start()
            assert arrived.acquire(timeout=30)
        assert executor.session("0").interrupt()
        for thread in threads:
            thread.join()
    assert outputs == ["True"] * count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"url": "127.0.0.1:8700"}, "Invalid url"),
        ({"url": "http://127.0.0.1:port"}, "Invalid url"),
        ({"url": "http://me:secret@127.0.0.1"}, "pass the token"),
        ({"token": "a\nb"}, "Invalid token"),
        ({"max_memory": 100}, "max_memory is the server's"),
        ({"env": {"TZ": "UTC"}}, "TZ.*serve --env"),
        ({"secrets": {}}, "server's to decide"),
        ({"timeuot": 1}, "did you mean 'timeout'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(OptionError, match=message):
        RemoteCodeExecutor(**{"url": "http://127.0.0.1:1", "token": "token"} | arguments)


@pytest.mark.parametrize(("greeting", "newer"), [({"revision": 2}, "client"), ({"protocol": 99}, "server")])
def test_a_server_of_another_release_gets_no_code_and_is_named(greeting, newer):
    with stub(result(), greeting=reply({"version": "7.1", **greeting})) as (executor, asked):
        with pytest.raises(UnsupportedError, match=rf"kernelexec 7\.1.*Install the {newer}'s release"):
            executor.execute("1")
        assert asked == []


@pytest.mark.parametrize(("size", "requests"), [(10, 5), (5000, 10)])
def test_a_sessions_options_go_with_each_cell_unless_they_are_too_large(size, requests):
    script = [result()] if requests == 5 else [reply(status=204), result()] * 5
    with stub(*script) as (executor, asked):
        session = executor.session("s", env={"A": "a" * size})
        assert [session.run("1").status for _ in range(5)] == ["ok"] * 5 and len(asked) == requests
