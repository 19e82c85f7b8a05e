"""Plain HTTP is read on its way, and a client should not be able to tell."""

import shutil
import threading

import pytest
from websockets.sync.server import serve

from kernelexec import BuiltInCodeExecutor, Secret
from kernelexec.network import gateway, tunnel
from network.servers import KEY, Proxy, serving
from support import printed, run_ok, told

pytestmark = pytest.mark.isolated

RAW = """
def ask(*paths, host='a.wild.test', headers=''):
    connection = socket.create_connection((host, 80))
    heads = [f'GET {path} HTTP/1.1\\r\\nHost: {host}\\r\\n{headers}\\r\\n' for path in paths]
    connection.sendall(''.join(heads).encode())
    return connection
def rest(connection):
    return connection.makefile('rb').read()
"""
CONNECT = "from websockets.sync.client import connect\n"


@pytest.fixture
def raw(inside):
    run_ok(inside, RAW)
    return inside


@pytest.fixture
def echo(internet):
    """A WebSocket server behind the sites' path /socket."""

    def greet_and_echo(connection):
        connection.send("hello")
        for message in connection:
            connection.send(message)

    with serve(greet_and_echo, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        internet.files["socket port"] = server.socket.getsockname()[1]
        yield


def test_a_websocket_works(inside, echo):
    code = """
with connect('ws://a.wild.test/socket', max_size=None) as ws:
    ws.send(large := os.urandom(3_000_000))
    print(ws.recv(), ws.recv() == large)
print(ws.close_code)
"""
    assert printed(inside, CONNECT + code).split() == ["hello", "True", "1000"]


def test_nodes_websocket_works(inside, echo, javascript):
    if printed(inside, "console.log(typeof WebSocket)", language="javascript") == "undefined":
        pytest.skip("needs Node 22")
    code = "const ws = new WebSocket('ws://a.wild.test/socket');\n"
    code += "console.log((await new Promise((ok, fail) => { ws.onmessage = ok; ws.onerror = fail })).data); ws.close()"
    assert printed(inside, code, language="javascript") == "hello"


def test_a_websocket_goes_through_the_hosts_proxy_in_a_tunnel(inside, echo, monkeypatch):
    with serving(handler=Proxy) as proxy:
        monkeypatch.setenv("http_proxy", f"http://user:password@127.0.0.1:{proxy.server_port}")
        assert printed(inside, CONNECT + "with connect('ws://a.wild.test/socket') as ws: print(ws.recv())") == "hello"
    assert [each["target"] for each in proxy.seen] == ["a.wild.test:80"]


def test_a_secrets_host_gets_no_websocket_and_loses_one_that_is_open(internet, echo):
    def session(host):
        return executor.session("s", secrets={"MINE": Secret(KEY, hosts=[host])})

    with BuiltInCodeExecutor(network=["api.example.test", "other.example.test"], preload=[]) as executor:
        run_ok(session("other.example.test"), CONNECT + "ws = connect('ws://api.example.test/socket'); ws.recv()")
        assert session("api.example.test").run("ws.send('a'); ws.recv()").error.name == "ConnectionClosedError"
        for scheme in ("ws", "wss"):
            result = session("api.example.test").run(f"connect('{scheme}://api.example.test/')")
            assert result.error.name == "InvalidStatus" and "secret" in told(result, "network")


def test_no_other_upgrade_is_carried(raw, seen):
    for protocols in ("h2c", "h2c, websocket"):
        result = run_ok(raw, f"ask('/', headers='Connection: Upgrade\\r\\nUpgrade: {protocols}\\r\\n').recv(12)")
        assert "200" in result.output and not result.notices
    assert "WebSocket" in told(raw.run("ask('/', headers='Upgrade: tcp\\r\\n').recv(12)"), "network")
    assert [each["headers"].get("Upgrade") for each in seen] == [None, "websocket", None]
    for asked in ("", "Upgrade: websocket\\r\\n"):
        assert "502" in printed(raw, f"ask('/to-h2c', headers='{asked}').recv(12)")


def test_requests_are_still_checked_after_an_upgrade_that_was_declined(raw, seen):
    code = "c = ask('/t.csv', headers='Upgrade: websocket\\r\\n')\n"
    code += "c.sendall(b'GET / HTTP/1.1\\r\\nHost: unlisted.example.test\\r\\n\\r\\n'); rest(c)"
    result = run_ok(raw, code)
    assert "42" in result.output and "another host" in told(result, "network") and len(seen) == 1


@pytest.mark.parametrize("host", ["a.wild.test", "api.example.test"])
@pytest.mark.parametrize("paths", [["/t.csv"], ["/t.csv", "/t.csv", "/after-the-end"]])
def test_a_client_that_half_closes_gets_its_responses(raw, host, paths):
    code = f"c = ask(*{paths}, host={host!r}); c.shutdown(socket.SHUT_WR); rest(c).count(b'a\\n42\\n')"
    assert printed(raw, code) == str(len(paths))


def test_clients_that_gave_up_on_a_silent_host_leave_room_for_others(raw, internet, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_CONNECTIONS", 2)
    internet.files["ended"], internet.files["hang up"] = threading.Semaphore(0), threading.Event()
    try:
        for _ in range(3):
            run_ok(raw, "ask('/silent').close()")
            assert internet.files["ended"].acquire(timeout=60)
        assert printed(raw, "requests.get('http://a.wild.test').status_code") == "200"
    finally:
        internet.files["hang up"].set()


@pytest.mark.skipif(not shutil.which("curl", path="/usr/bin"), reason="needs curl")
@pytest.mark.parametrize("site", ["http://a.wild.test", "https://api.example.test"])
def test_a_client_can_retry_when_its_host_closes_an_idle_connection_too_late_to_be_seen(inside, seen, site):
    done = inside.command(["curl", "-fsS", f"{site}/last", f"{site}/t.csv"])
    assert (done.stdout, done.stderr, list(done.notices)) == (b"a\n42\n", b"", [])
    assert [each["target"] for each in seen] == ["/last", "/t.csv"]


def test_an_idle_connection_ends_as_it_would_with_nothing_between(raw, monkeypatch):
    assert printed(raw, "rest(ask('/close'))[:12]") == "b'HTTP/1.1 200'"
    monkeypatch.setattr(tunnel, "FIRST_BYTES_SECONDS", 0.01)
    assert printed(raw, "rest(ask())") == "b''"
