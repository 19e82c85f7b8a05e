import base64
import contextlib
import glob
import io
import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import zipfile

import pytest

from kernelexec import BuiltInCodeExecutor, ContainerCodeExecutor, OptionError, RemoteCodeExecutor, Secret
from kernelexec.network import gateway
from network.servers import KEY, Proxy, serving
from servers.serving import running_server
from support import numbers, printed, run_ok, told, wait_until

pytestmark = pytest.mark.isolated

URLS = [f"{scheme}://{host}/t.csv" for scheme in ("http", "https") for host in ("api.example.test", "a.wild.test")]


def each_url(template):
    return "\n".join(template.replace("URL", url) for url in URLS)


@pytest.mark.parametrize(
    "code",
    [
        "print(urllib.request.urlopen('URL').read().split()[1].decode())",
        "print(requests.get('URL').text.split()[1])",
        "import httpx; print(httpx.get('URL').text.split()[1])",
        "import pandas; print(pandas.read_csv('URL').a[0])",
    ],
)
def test_pythons_clients_work_unchanged(inside, code):
    assert printed(inside, each_url(code)).split() == ["42"] * 4


def test_node_works_unchanged(inside, javascript):
    code = each_url("console.log((await (await fetch('URL')).text()).split('\\n')[1]);")
    assert printed(inside, code, language="javascript").split() == ["42"] * 4


@pytest.mark.skipif(not shutil.which("curl", path="/usr/bin"), reason="needs curl")
def test_curl_works_unchanged(inside):
    assert inside.command(each_url("curl -fsS URL")).stdout == b"a\n42\n" * 4


def test_pip_works_unchanged(inside, internet):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "answer = 42")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    internet.files["/tiny-1-py3-none-any.whl"] = wheel.getvalue()
    internet.files["/simple/tiny/"] = b'<a href="https://a.wild.test/tiny-1-py3-none-any.whl">tiny</a>'
    run_ok(inside, "%pip install -q --index-url https://api.example.test/simple tiny")
    assert printed(inside, "import tiny; tiny.answer") == "42"


@pytest.fixture
def postgres():
    found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
    if not found[0]:
        pytest.skip("needs PostgreSQL")
    programs, user = os.path.dirname(found[0]), {"user": "nobody"} if os.getuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, **user}
        subprocess.run([f"{programs}/initdb", "--no-sync", "-A", "trust", "-U", "ada", "data"], check=True, **options)
        command = [f"{programs}/postgres", "-D", "data", "-k", "", "-h", "127.0.0.1"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={"LC_ALL": "C"}, **options) as server:
            try:
                assert any("ready to accept" in line for line in server.stderr)
                yield
            finally:
                server.send_signal(2)


def test_a_database_driver_reaches_a_listed_port(postgres):
    query = "db = psycopg.connect('host={} user=ada dbname=postgres')\n"
    query += "print(len(db.execute('select generate_series(1, 99999)').fetchall()))"
    with BuiltInCodeExecutor(network=["db.internal.test:5432"], preload=[]) as executor:
        session = executor.session("by name")
        assert printed(session, "import psycopg\n" + query.format("db.internal.test")) == "99999"
        assert session.run(query.format("127.0.0.1")).status == "error"
        session = executor.session("on loopback", network=["localhost:5432"])
        assert printed(session, "import psycopg\n" + query.format("localhost")) == "99999"


def test_anything_else_is_refused_named_and_audited(inside, seen, audited):
    attempts = {
        "requests.get('https://unlisted.example.test')": "unlisted.example.test was refused",
        "requests.get('http://api.example.test/redirect?to=http://unlisted.example.test')": "unlisted.example.test was",
        "socket.create_connection(('other.example.test', 8443))": "other.example.test:8443 was refused",
        "socket.create_connection(('192.0.2.1', 22))": "192.0.2.1:22 was refused",
        "requests.get('http://127.0.8.1')": "127.0.8.1:80 was refused",
    }
    for code, refusal in attempts.items():
        result = inside.run(code)
        assert result.status == "error" and refusal in result.to_text(), code
        assert "api.example.test, other.example.test, *.wild.test" in told(result, "network")
    assert [request["target"][:9] for request in seen] == ["/redirect"]
    assert "unlisted" in inside.command(["python", "-c", "import socket; socket.gethostbyname('unlisted')"]).notices[0]
    events = [each for each in audited if each.kind == "network" and each.session_id == inside.session_id]
    assert [(each.host, each.port, each.allowed) for each in events][:4] == [
        ("unlisted.example.test", None, False),
        ("api.example.test", 80, True),
        ("unlisted.example.test", None, False),
        ("other.example.test", 8443, False),
    ]


def test_a_listed_name_is_no_way_to_a_private_address_or_another_site(inside, seen):
    attempts = {
        "requests.get('http://rebound.wild.test').raise_for_status()": "private address",
        "requests.get('https://rebound.wild.test')": "private address",
        "requests.get('http://a.wild.test', headers={'Host': 'x.test'}).raise_for_status()": "another host",
        "requests.get('https://api.example.test', headers={'Host': 'a.wild.test'}).raise_for_status()": "another host",
        "ssl.create_default_context().wrap_socket(socket.create_connection(('a.wild.test', 443)), "
        "server_hostname='unlisted.example.test')": "another host",
        "requests.get('http://a.wild.test', headers={'A': 'a' * 400_000}).raise_for_status()": "64 KB of headers",
    }
    for code, reason in attempts.items():
        result = inside.run(code)
        assert result.status == "error" and reason in told(result, "network"), code
    assert seen == []


def test_no_dns_or_udp_leaves_the_sandbox(inside):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(3)]
        for server, port in zip(servers, (53, 443, 9999), strict=True):
            server.bind(("0.0.0.0", port))
        run_ok(
            inside,
            "for host in ('127.0.0.1', '127.0.8.1', 'api.example.test', 'data.wild.test'):\n"
            "    for port in (53, 443, 9999): socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', (host, port))\n"
            "requests.get('http://a.wild.test')",
        )
        assert select.select(servers, [], [], 0)[0] == []


def test_a_cells_own_server_still_works_and_connections_are_limited(inside, monkeypatch):
    run_ok(inside, "own = socket.create_server(('127.0.0.1', 8000)); socket.create_connection(('localhost', 8000))")
    monkeypatch.setattr(gateway, "MAX_CONNECTIONS", 2)
    result = inside.run("held = [socket.create_connection(('a.wild.test', 80)) for _ in range(3)]; held[2].recv(1)")
    assert result.error.name == "ConnectionResetError" and 2 in numbers(told(result, "network"))


def test_a_flood_of_refusals_is_audited_in_bounded_memory(internet):
    def slow(event):
        released.wait(100)
        events.append(event)

    events, released = [], threading.Event()
    with BuiltInCodeExecutor(network=["a.wild.test"], preload=[]) as executor:
        session = executor.session("s")
        run_ok(session, "import socket")
        executor.manager._handle.pool.auditor.listeners.append(slow)
        job = session.submit(
            "for n in range(3000):\n    try: socket.gethostbyname(f'n{n}.test')\n    except OSError: pass\nprint(1)"
        )
        next(job.events())
        released.set()
        wait_until(lambda: sum(getattr(each, "count", 0) for each in events) == 3000)
    assert len(events) < 1100


def test_it_holds_in_a_branch_and_for_one_session(listed, inside, seen):
    run_ok(inside, "shared = (n for n in [1])")
    with inside.fork("branch") as branch:
        assert (
            printed(branch, "next(shared), requests.get('https://api.example.test', auth=(KEY, '')).ok") == "(1, True)"
        )
        assert "unlisted" in told(branch.run("requests.get('http://unlisted.example.test')"), "network")
    assert seen[0]["headers"]["Authorization"] == "Basic " + base64.b64encode(f"{KEY}:".encode()).decode()
    with listed.session("offline", network=False) as offline:
        assert offline.run("import urllib.request; urllib.request.urlopen('http://api.example.test')").status == "error"


def test_it_holds_in_a_container(container_engine, seen):
    get = "import os, urllib.request as web; print(web.urlopen('{}?' + os.environ['KEY']).read())"
    with serving() as direct:
        network = ["api.example.test", "a.wild.test", f"127.0.8.1:{direct.server_port}"]
        secrets = {"KEY": Secret(KEY, hosts=["api.example.test"])}
        with ContainerCodeExecutor("kernelexec-test", network=network, secrets=secrets) as executor:
            session = executor.session("s")
            for url in ("https://api.example.test/", "https://a.wild.test/", f"http://{network[2]}/"):
                assert "/?secret-KEY-" in printed(session, get.format(url))
            assert "unlisted" in told(session.run(get.format("http://unlisted.example.test")), "network")
            assert "CapEff:\t0000000000000000" in session.command("cat /proc/self/status").stdout.decode()
    assert ["0123456789" in request["target"] for request in seen + direct.seen] == [True, False, False]


def test_the_hosts_own_proxy_is_used(internet, monkeypatch):
    with (
        serving(handler=Proxy) as proxy,
        BuiltInCodeExecutor(network=["proxied.test", "*.wild.test"], preload=[]) as executor,
    ):
        for name in ("http_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://user:p%40ss@127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "a.wild.test")
        session = executor.session("s")
        urls = ["http://proxied.test/a", "https://proxied.test/b", "https://a.wild.test", "http://rebound.wild.test"]
        assert (
            printed(session, f"import requests; [requests.get(url).status_code for url in {urls}]")
            == "[200, 200, 200, 403]"
        )
    assert [each["target"] for each in proxy.seen] == ["http://proxied.test:80/a", "proxied.test:443"]
    assert {each["headers"]["Proxy-Authorization"] for each in proxy.seen} == {"Basic dXNlcjpwQHNz"}


def test_a_servers_flags_and_its_clients_own_lists(tmp_path):
    get = "import os, requests; print(requests.get('http://{}', headers=dict(A=os.environ['{}'])).text)"
    with serving() as one, serving() as two:
        first, second = (f"127.0.0.1:{each.server_port}" for each in (one, two))
        flags = [
            f"--allow-host={first}",
            f"--allow-host={second}",
            f"--secret=KEY={first}",
            f"--audit-log={tmp_path}/log",
        ]
        with (
            running_server(*flags, env=os.environ | {"KEY": KEY}) as server,
            RemoteCodeExecutor(server.url, server.token) as remote,
        ):
            assert f"only these hosts: {first}, {second}. These" in remote.tool_definition().description
            assert KEY not in printed(remote.session("all"), get.format(first, "KEY"))
            own = remote.session("own", network=[second], secrets={"MINE": Secret("my-own-key", hosts=[second])})
            assert "my-own-key" not in printed(own, get.format(second, "MINE"))
            assert first in told(own.run(get.format(first, "KEY")), "network")
            for wider in (True, ["127.0.0.1:22"]):
                with pytest.raises(OptionError, match="beyond what this server allows"):
                    remote.session("wider", network=wider).run("1")
    assert [each.seen[0]["headers"]["A"] for each in (one, two)] == [KEY, "my-own-key"] and len(one.seen) == 1
    assert '"kind": "network"' in (tmp_path / "log").read_text()
