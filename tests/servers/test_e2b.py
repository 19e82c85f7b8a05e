"""E2B's client against a real server. It is always given both URLs, so it never calls E2B."""

import asyncio
import base64
import io
import re
import shlex
import socket
from datetime import timedelta
from pathlib import Path

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from servers.serving import running_server
from support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


def at(server, token=None):
    return {"api_key": token or server.token, "api_url": server.url, "sandbox_url": server.url}


@pytest.fixture(scope="module")
def sandbox(native_server):
    with Sandbox.create(envs={"A": "1", "B": "2"}, timeout=3600, **at(native_server)) as made:
        yield made


def test_output_results_and_errors(sandbox):
    code = (
        "from IPython.display import display\nprint('a\\u2028b')\n"
        "display({'text/html': '<b>x</b>', 'application/json': {'k': 1}, 'text/x-own': 'y'}, raw=True)\n6 * 7"
    )
    execution = sandbox.run_code(code)
    shown = execution.results[0]
    assert ("".join(execution.logs.stdout), execution.text, len(execution.results)) == ("a\u2028b\n", "42", 2)
    assert (shown.html, shown.json, shown.extra) == ("<b>x</b>", {"k": 1}, {"text/x-own": "y"})
    assert sandbox.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert sandbox.run_code("echo $A$B", language="bash", envs={"B": "3"}).logs.stdout == ["13\n"]


def test_a_saved_image_is_one_result(sandbox):
    code = "from PIL import Image\nimage = Image.new('RGB', (9, 9), 'red')\nimage.save('red.png')"
    (saved,) = sandbox.run_code(code).results
    assert base64.b64decode(saved.png) == sandbox.files.read("red.png", "bytes")
    assert len(sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1]); plt.savefig('a.png')").results) == 1


def test_every_kind_of_chart(sandbox):
    code = """import matplotlib.pyplot as plt
_, (a, b, c, d, e, f) = plt.subplots(6)
a.plot([1, 2], [3, 4]); a.set_xlabel('Time (s)'); b.scatter([1], [2]); c.bar(['x'], [5])
d.pie([1, 3]); e.boxplot([1, 2, 3]); f.hist([1, 1, 2], bins=2); plt.show()"""
    (result,) = sandbox.run_code(code).results
    line, scatter, bar, pie, box, histogram = result.chart.elements
    assert result.png
    assert (line.type, line.x_unit, line.elements[0].points) == ("line", "s", [(1, 3), (2, 4)])
    assert (scatter.type, scatter.elements[0].points) == ("scatter", [(1, 2)])
    assert (bar.elements[0].label, bar.elements[0].value, box.elements[0].median) == ("x", 5, 2)
    assert [each.angle for each in pie.elements] == pytest.approx([90, 270])
    assert [each.value for each in histogram.elements] == [2, 1]


def test_files(sandbox):
    written = sandbox.files.write("/home/user/d/é.txt", "one")
    sandbox.files.write_files([{"path": "~/a", "data": b"\xff"}, {"path": "d/b", "data": "two"}])
    sandbox.files.write("c", io.BytesIO(b"three"), gzip=True)
    assert written.path == "/home/user/d/é.txt"
    assert sandbox.run_code(f"len(open({written.path!r}).read())").text == "3"
    assert sandbox.run_code("open('/home/user/d/b').read()").text == "two"
    assert [sandbox.files.read(path, "bytes") for path in ("a", "/home/user/d/b", "c")] == [b"\xff", b"two", b"three"]
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("missing")
    for path in ("/outside", "/home/user/../x", "../x"):
        with pytest.raises(e2b.InvalidArgumentException, match="workspace"):
            sandbox.files.write(path, "")


def test_contexts_share_files_and_not_variables(sandbox):
    context = sandbox.create_code_context()
    assert sandbox.run_code("own = 1; open('shared', 'w').write('x')", context=context).text == "1"
    assert (sandbox.files.read("shared"), sandbox.run_code("own").error.name) == ("x", "NameError")
    first, *_, last = sandbox.list_code_contexts()
    assert (first.id, last.id, last.cwd) == ("default", context.id, "/home/user")
    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert sandbox.files.read("shared") == "x"
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


def test_a_rollback_says_that_it_takes_other_contexts_writes(sandbox):
    sandbox.run_code("import os")
    sandbox.create_code_context()
    assert "other contexts wrote" in "".join(sandbox.run_code("os._exit(1)").logs.stderr)


def test_code_starts_at_home_or_in_its_contexts_directory(sandbox):
    assert sandbox.run_code("import os; os.getcwd()").text == "/home/user"
    assert sandbox.commands.run("pwd").stdout == "/home/user\n"
    context = sandbox.create_code_context(cwd="/home/user/project/src")
    for _ in range(2):
        assert sandbox.run_code("import os; open('here', 'w'); os.getcwd()", context=context).text == context.cwd
        sandbox.restart_code_context(context)
    assert context.cwd == "/home/user/project/src" and sandbox.files.exists("project/src/here")
    with pytest.raises(e2b.SandboxException, match="/root"):
        sandbox.create_code_context(cwd="/root")


def test_the_default_javascript_context(sandbox, javascript):
    (context,) = (each for each in sandbox.list_code_contexts() if each.language == "javascript")
    sandbox.run_code("var n = 5", language="js")
    assert sandbox.run_code("`${n} ${process.cwd()} ${process.env.A}`", context=context).text == "5 /home/user 1"


def test_a_dataframe_has_its_data(sandbox):
    code = "import pandas as pd\npd.DataFrame({'a': [0.1 + 0.2, None], 2: pd.to_datetime(['2026-01-02', None])})"
    assert sandbox.run_code(code).results[0].data == {"a": [0.1 + 0.2, None], "2": ["2026-01-02T00:00:00", None]}
    code = "pd.DataFrame([[2**63 - 1, float('inf')]], index=pd.Index(['Oslo'], name='city'), columns=['n', 'n'])"
    assert sandbox.run_code(code).results[0].data == {"city": ["Oslo"], "n": [2**63 - 1], "n_1": ["inf"]}
    large = sandbox.run_code("pd.DataFrame({'a': range(250_001)})")
    assert large.results[0].data is None and "without its data" in "".join(large.logs.stderr)


def test_metrics(native_server):
    with Sandbox.create(**at(native_server)) as sandbox:
        (idle,) = sandbox.get_metrics()
        sandbox.run_code("held = b'x' * (100 << 20); open('file', 'wb').write(bytes(5000))")
        sandbox.commands.run("while :; do :; done", background=True)
        first, busy = sandbox.get_metrics()
        assert first == idle and (idle.mem_used, idle.disk_used) == (0, 0)
        assert (busy.mem_used >> 20, busy.mem_total >> 20) == (pytest.approx(110, abs=20), 512)
        assert busy.disk_used == 5000
        wait_until(lambda: sandbox.get_metrics()[-1].cpu_used_pct > 0)
        assert sandbox.get_metrics(end=idle.timestamp - timedelta(seconds=1)) == []


def test_a_snapshot_outlasts_its_sandbox_and_the_server(tmp_path):
    with running_server("--state-dir", tmp_path) as server, Sandbox.create(envs={"A": "1"}, **at(server)) as source:
        source.run_code("import os; x = 1")
        source.files.write("a", "first", metadata={"kind": "note"})
        unnamed = source.create_snapshot()
        source.create_snapshot("bare")
        source.files.write("a", "second")
        bare = source.create_snapshot("bare", mode="filesystem")
        assert source.list_snapshots().next_items() == [unnamed, bare] and bare.names == ["bare:default"]
    with running_server("--state-dir", tmp_path) as server:
        for envs, seen in (({}, "1"), ({"A": "2"}, "2")):
            with Sandbox.create(unnamed.snapshot_id, envs=envs, **at(server)) as copy:
                assert copy.run_code("x += 1; f'{x} {os.environ[\"A\"]} {os.getcwd()}'").text == f"2 {seen} /home/user"
                assert (copy.files.read("a"), copy.files.get_info("a").metadata) == ("first", {"kind": "note"})
        with Sandbox.create("bare", **at(server)) as copy:
            assert (copy.files.read("a"), copy.run_code("x").error.name) == ("second", "NameError")
        assert [Sandbox.delete_snapshot("bare", **at(server)) for _ in range(2)] == [True, False]
        with pytest.raises(e2b.SandboxException, match="no snapshot bare"):
            Sandbox.create("bare", **at(server))


def test_output_streams_and_a_client_that_leaves_interrupts_its_cell(sandbox):
    def leave(message):
        raise EOFError

    with pytest.raises(EOFError):
        sandbox.run_code("import time; kept = 1; print('begun', flush=True); time.sleep(200)", on_stdout=leave)
    assert sandbox.run_code("kept", timeout=60).text == "1"


def test_the_async_client_manages_sandboxes(native_server):
    async def main(options):
        first = await AsyncSandbox.create(metadata={"a b": "c&d"}, idempotency_key="once", **options)
        assert (await AsyncSandbox.create(idempotency_key="once", **options)).sandbox_id == first.sandbox_id
        await first.run_code("x = 42")
        again = await AsyncSandbox.connect(first.sandbox_id, **options)
        assert (await again.run_code("x")).text == "42"
        await again.set_timeout(7200)
        (info,) = await AsyncSandbox.list(e2b.SandboxQuery(metadata={"a b": "c&d"}), **options).next_items()
        assert (info.end_at - (await again.get_info()).started_at).total_seconds() >= 7200
        answers = [await call() for call in (first.is_running, first.kill, first.is_running, first.kill)]
        assert answers == [True, True, False, False]

    asyncio.run(main(at(native_server)))


def test_expiry_deletes_the_session(native_server, api):
    sandbox = Sandbox.create(**at(native_server))
    sandbox.files.write("a", "")
    session = f"/v1/sessions/{sandbox.sandbox_id}"
    assert api.get(session).status_code == 200
    sandbox.set_timeout(0)
    wait_until(lambda: api.get(session).status_code == 404)
    with pytest.raises(e2b.NotFoundException, match="timed out"):
        sandbox.run_code("1")


def test_killing_a_sandbox_ends_its_cell_as_e2b_does(native_server):
    doomed = Sandbox.create(**at(native_server))
    with pytest.raises(e2b.TimeoutException, match="killed"):
        doomed.run_code("import time; print(flush=True); time.sleep(200)", on_stdout=lambda _: doomed.kill())
    for call in (lambda: doomed.files.exists("a"), lambda: doomed.commands.run("true")):
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            call()


def test_forks_have_their_own_variables_and_files(native_server):
    with Sandbox.create(envs={"A": "1"}, **at(native_server)) as parent:
        (unused,) = parent.fork()
        parent.run_code("x = 40; open('a', 'w').write('old')")
        first, second = parent.fork(count=2)
        first.run_code("x += 2; open('a', 'w').write('new')")
        found = [(each.run_code("x").text, each.files.read("a")) for each in (parent, first, second)]
        assert found == [("40", "old"), ("42", "new"), ("40", "old")]
    assert (second.commands.run("echo $A").stdout, unused.files.list(".")) == ("1\n", [])
    assert all(each.kill() for each in (unused, first, second))


def test_pause_and_resume(tmp_path):
    with running_server("--state-dir", tmp_path) as server:
        unused, sandbox = Sandbox.create(**at(server)), Sandbox.create(**at(server))
        context = sandbox.create_code_context()
        sandbox.run_code("x = 1")
        sandbox.run_code("x = 2", context=context)
        assert [unused.pause(), sandbox.pause(), sandbox.pause(), sandbox.is_running()] == [True, True, False, False]
        with pytest.raises(e2b.TimeoutException, match="paused"):
            sandbox.run_code("x")
        again = sandbox.connect(timeout=600)
        assert [again.run_code("x", context=each).text for each in (None, context)] == ["1", "2"]
        paused = Sandbox.list(e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED]), **at(server)).next_items()
        assert [each.sandbox_id for each in paused] == [unused.sandbox_id]
        assert again.get_info().end_at < paused[0].end_at


def test_a_sandbox_can_narrow_the_servers_network():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = [each.getsockname()[1] for each in (one, two)]
        first, second = (f"127.0.0.1:{port}" for port in ports)
        code = f"import socket\n[not socket.socket().connect_ex(('127.0.0.1', port)) for port in {ports}]"

        def reached(**options):
            with Sandbox.create(**options, **at(server)) as sandbox:
                in_command = sandbox.commands.run(f"python -c {shlex.quote(code.replace('[not', 'print([not') + ')')}")
                in_context = sandbox.run_code(code, context=sandbox.create_code_context()).text
                assert in_command.stdout.strip() == in_context == sandbox.run_code(code).text
                return in_context

        with running_server("--allow-host", first, "--allow-host", second) as server:
            assert reached(network={"allow_public_traffic": False}) == "[True, True]"
            assert reached(network={"allow_out": [second], "deny_out": [e2b.ALL_TRAFFIC]}) == "[False, True]"
            assert reached(allow_internet_access=False) == "[False, False]"
            for network in ({"allow_out": ["127.0.0.1:1"]}, {"allow_out": [e2b.ALL_TRAFFIC]}, {"deny_out": [first]}):
                with pytest.raises(e2b.SandboxException, match=r"beyond|deny_out"):
                    Sandbox.create(network=network, **at(server))


def test_a_sandbox_without_internet_stays_so_when_the_server_gets_some(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with running_server("--state-dir", tmp_path) as server:
            sandbox_id = Sandbox.create(allow_internet_access=False, **at(server)).sandbox_id
        with running_server("--state-dir", tmp_path, "--allow-host", f"{host}:{port}") as server:
            code = f"import socket; socket.socket().connect_ex({(host, port)}) == 0"
            assert Sandbox.connect(sandbox_id, **at(server)).run_code(code).text == "False"


def test_tokens(native_server, api, sandbox):
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(**at(native_server, "wrong"))
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id, **at(native_server, "other-token"))
    with Sandbox.create(**at(native_server)) as other:
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": other._envd_access_token}
        headers["E2B-Traffic-Access-Token"] = other.traffic_access_token
        for path in ("/execute", "/contexts", "/files", "/health"):
            assert api.post(path, headers=headers).status_code == 401
        malformed = api.post("/execute", content="{", headers=headers | {"E2b-Sandbox-Id": other.sandbox_id})
        assert malformed.json()["code"] == 400


def test_calls_that_are_not_served_say_so(native_server, sandbox):
    for call in (
        lambda: sandbox.connect(on_resume="reboot"),
        lambda: Sandbox.create(lifecycle={"paused_retention": 3600}, **at(native_server)),
        lambda: Sandbox.create(cpu_count=8, **at(native_server)),
    ):
        with pytest.raises(e2b.SandboxException, match="kernelexec does not serve"):
            call()
    with pytest.raises(e2b.SandboxException, match="network is off"):
        Sandbox.create(allow_internet_access=True, **at(native_server))


def test_a_sandbox_outlasts_a_restart_without_its_tokens_on_disk(tmp_path):
    with running_server("--state-dir", tmp_path) as server:
        before = Sandbox.create(**at(server))
        context = before.create_code_context()
        before.run_code("x = 42; open('a', 'w').write('x')", context=context)
    saved = (tmp_path / "leases" / f"{before.sandbox_id}.json").read_text()
    assert not any(token in saved for token in (server.token, before.traffic_access_token, before._envd_access_token))
    with running_server("--state-dir", tmp_path) as server:
        after = Sandbox.connect(before.sandbox_id, **at(server))
        assert (after.run_code("x", context=context).text, after.files.read("a")) == ("42", "x")


def test_a_stock_kernel(stock_kernel_server):
    with Sandbox.create(envs={"A": "42"}, **at(stock_kernel_server)) as sandbox:
        assert sandbox.run_code("import os; int(os.environ['A'])").text == "42"
        assert sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1]); plt.show()").results[0].png


def test_the_manuals_examples(native_server, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "vendor-protocols.md").read_text()
    code = "\n".join(re.findall(r"^```py\n(.*?)^```", page, re.S | re.M))
    assert code.count("http://127.0.0.1:8700") == 2
    monkeypatch.setenv("KERNELEXEC_TOKEN", native_server.token)
    exec(code.replace("http://127.0.0.1:8700", native_server.url), {})
    assert capsys.readouterr().out.split() == ["42", "42"]
