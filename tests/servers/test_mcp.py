"""The official client against real server processes."""

import asyncio
import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import uuid

import httpx2
import psutil
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from kernelexec.errors import OptionError
from kernelexec.servers.mcp.calls import MAX_FILE_BYTES
from kernelexec.servers.tokens import Tokens
from support import HANG, PATIENCE, picture, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

COMMAND = [sys.executable, "-m", "kernelexec", "mcp", "--preload=json"]  # The default modules take seconds.
PROXY = ["--public-host", "mcp.example.test"]
CHART = "import matplotlib.pyplot as plt\nplt.plot([1, x])\nplt.show()"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "sales.csv").write_text("north,12")
    return folder


@contextlib.contextmanager
def started(*flags, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *flags], text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def url(data):
    with started("--http", "--port", "0", "--token", "ann", "--token", "bob", "--mount", data, *PROXY) as process:
        yield process.stderr.readline().split()[-1]
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert process.stdout.read() == ""


@contextlib.asynccontextmanager
async def over_http(url, token="ann", headers=None, **options):
    headers = {"Authorization": f"Bearer {token}", **(headers or {})}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


def over_stdio(*flags, **options):
    return Client(StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *map(str, flags)]), **options)


@pytest.fixture(
    scope="module", params=["stdio", "http", pytest.param("stdio-legacy", marks=pytest.mark.slow), "http-legacy"]
)
async def client(request, data, url):
    options = {"mode": "legacy"} if request.param.endswith("legacy") else {}
    opened = over_http(url, **options) if "http" in request.param else over_stdio("--mount", data, **options)
    async with opened as connected:
        assert (connected.protocol_version == "2025-11-25") == bool(options)
        yield connected


@pytest.fixture
def call(client):
    session_id = uuid.uuid4().hex

    async def call(tool="execute_code", *, progress=None, **arguments):
        return await client.call_tool(tool, {"session_id": session_id} | arguments, progress_callback=progress)

    return call


def text(result, *, is_error=False):
    assert result.is_error == is_error, result.content[0].text
    return result.content[0].text


async def test_a_variable_lasts_in_its_session_and_a_chart_follows_the_text(call):
    text(await call(code="x = 41", language=None))
    drawn = await call(code=f"print(x + 1)\n{CHART}")
    assert "42" in text(drawn)
    assert [part.type for part in drawn.content] == ["text", "image"]
    assert base64.b64decode(drawn.content[1].data).startswith(b"\x89PNG")
    failed = await call(code=f"{CHART}\n1 / 0")
    assert "ZeroDivisionError" in text(failed, is_error=False)
    assert failed.content[1].type == "image"
    assert "NameError" in text(await call(code="x", session_id=str(uuid.uuid4())), is_error=True)


async def test_the_model_is_told_of_the_one_folder_that_it_sees(client, call, data):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert list(tools) == [
        "execute_code",
        "undo",
        "checkpoint",
        "restore",
        "restart",
        "describe_session",
        "script",
        "rerun",
        "read_file",
        "write_file",
    ]
    assert f"{data} (read-only)" in tools["execute_code"].description
    assert list(tools["execute_code"].input_schema["properties"]) == ["code", "language", "timeout", "session_id"]
    assert "north,12" in text(await call(code=f"open('{data}/sales.csv').read()"))
    assert "files: []" in text(await call(code="import os\nprint('files:', os.listdir())"))


async def test_undo_describe_and_restart(call):
    await call(code="total = 1234")
    await call(code="total = 0")
    text(await call("undo"))
    assert "1234" in text(await call("describe_session"))
    text(await call("restart"))
    assert "NameError" in text(await call(code="total"), is_error=True)


async def test_a_script_and_a_rerun(call):
    await call("write_file", path="n", content="1")
    for code in ["n = int(open('n').read())", "unused = 0", "x = n * 2", f"print('x is', x)\n{CHART}"]:
        await call(code=code)
    script = text(await call("script", variable="x"))
    assert "# Cell 3\nx = n * 2" in script and "unused" not in script
    await call("write_file", path="n", content="4")
    said, chart = (await call("rerun")).content
    assert re.search(r"Cell 1:(?s:.*)Cell 4:\nx is 8", said.text) and chart.type == "image"
    assert "Nothing was changed" in text(await call("rerun", cell=3, code="x = m"), is_error=True)
    assert "x is 12" in (await call("rerun", cell=3, code="x = n * 3")).content[0].text
    await call(code=f"long = {'1' * 30_000!r}")
    assert "saved as script-" in text(await call("script", variable="long"))


async def test_checkpoint_and_restore(call):
    await call(code="total = 1234")
    assert "'loaded'" in text(await call("checkpoint", name="loaded"))
    await call(code="total = 0")
    assert "It has 'loaded'" in text(await call("restore", name="other"), is_error=True)
    text(await call("restore", name="loaded"))
    assert "1234" in text(await call(code="total"))


async def test_a_long_cell_reports_progress_and_can_be_cancelled(call):
    begun = asyncio.Event()

    async def progress(_seconds, _total, message):
        if message == "step one":
            begun.set()

    await call(code="kept = 77")
    running = asyncio.create_task(call(code=f"print('step one')\n{HANG}", progress=progress))
    await asyncio.wait_for(begun.wait(), PATIENCE)
    running.cancel()
    assert "77" in text(await asyncio.wait_for(call(code="kept"), PATIENCE))


async def test_files_cross_as_text_base64_and_images(call):
    text(await call("write_file", path="notes/é.txt", content="é" * 20_000 + "end"))
    assert text(await call("read_file", path="notes/é.txt")).endswith("read on with offset=20000]")
    assert text(await call("read_file", path="notes/é.txt", offset=20_000)) == "end"
    encoded = base64.encodebytes(picture()).decode()
    text(await call("write_file", path="a.png", content=encoded, encoding="base64"))
    assert base64.b64decode((await call("read_file", path="a.png")).content[1].data) == picture()
    assert base64.b64decode(text(await call("read_file", path="a.png", encoding="base64"))) == picture()


async def test_large_images_fit_what_the_client_accepts(url):
    noise = "display(Image.frombytes('RGB', (600, 600), os.urandom(3 * 600**2)))"
    code = f"import os\nfrom PIL import Image\nfor _ in range(4): {noise}"
    async with over_http(url, mode="legacy") as client:
        result = await client.call_tool("execute_code", {"code": code})
    assert [part.type for part in result.content] == ["text", *["image"] * 4]


async def test_mistakes_are_errors_that_say_what_to_do(call):
    for tool, arguments, advice in [
        ("execute_code", {}, "code as one string"),
        ("execute_code", {"code": "1", "language": "cobol"}, "Use python"),
        ("execute_code", {"code": "1", "session": "a"}, "without 'session'"),
        ("execute_code", {"code": "1", "session_id": 3}, "session_id"),
        ("undo", {"steps": 0}, "greater than 0"),
        ("undo", {"cls": 1}, "the arguments are session_id, steps"),
        ("read_file", {"path": "missing.txt"}, "missing.txt"),
        ("write_file", {"path": "a", "content": "?", "encoding": "base64"}, "not valid base64"),
    ]:
        assert advice in text(await call(tool, **arguments), is_error=True)


async def test_the_largest_file_fits_through_http_both_ways(url):
    content = "\n" * MAX_FILE_BYTES
    async with over_http(url, headers={"X-Session-Id": "large"}) as client:
        text(await client.call_tool("write_file", {"path": "big", "content": content}))
        refused = await client.call_tool("write_file", {"path": "big", "content": content + "!"})
        assert "limit of 10 MB" in text(refused, is_error=True)
        read = await client.call_tool("read_file", {"path": "big", "encoding": "base64"})
        assert len(base64.b64decode(text(read))) == MAX_FILE_BYTES
        text(await client.call_tool("execute_code", {"code": "import os; os.truncate('big', 2**30 + 1)"}))
        assert "limit of 10 MB" in text(await client.call_tool("read_file", {"path": "big"}), is_error=True)
        text(await client.call_tool("execute_code", {"code": "os.remove('big')"}))


async def test_a_header_names_a_session_among_its_tokens_own(url):
    async def run(token, chat, code, **more):
        async with over_http(url, token, {"X-Session-Id": chat}) as client:
            return (await client.call_tool("execute_code", {"code": code, **more})).content[0].text

    await run("ann", "chat-1", "mine = 55")
    assert await run("ann", "chat-1", "mine") == await run("ann", "chat-1", "mine", session_id="default") == "55"
    assert "NameError" in await run("bob", "chat-1", "mine")
    assert "NameError" in await run("ann", "chat-2", "mine")
    assert "NameError" in await run("ann", "chat-2", "mine", session_id="chat-1")
    assert "one conversation's id" in await run("ann", "{{CHAT_ID}}", "mine")


@pytest.mark.parametrize("options", [{}, {"mode": "legacy"}], ids=["current", "legacy"])
async def test_over_http_a_conversation_is_given_its_session(url, options):
    def told(result):
        return re.search(r'pass session_id="(\w+)"', result.content[-1].text)[1]

    async with over_http(url, **options) as one, over_http(url, **options) as other:
        made = told(await one.call_tool("execute_code", {"code": "mine = 55"}))
        for client in (one, other):
            assert "NameError" in text(await client.call_tool("execute_code", {"code": "mine"}), is_error=True)
        assert text(await one.call_tool("execute_code", {"code": "mine", "session_id": made})) == "55"
        written = told(await other.call_tool("write_file", {"path": "a.txt", "content": "7"}))
        assert text(await other.call_tool("read_file", {"path": "a.txt", "session_id": written})) == "7"
        for name in ("default", "analysis"):
            refused = await one.call_tool("execute_code", {"code": "1", "session_id": name})
            assert "leave it out" in text(refused, is_error=True)
        assert "default" not in (await one.list_tools()).tools[0].input_schema["properties"]["session_id"]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer eve"}])
@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
def test_http_needs_a_token(url, method, headers):
    assert url.startswith("http://127.0.0.1:")
    assert httpx2.request(method, url, headers=headers, trust_env=False).status_code == 401


async def test_an_unknown_tool_is_an_error_of_the_protocol(call):
    with pytest.raises(MCPError, match=r"no tool 'missing'.*execute_code") as raised:
        await call("missing", session_id=7)
    assert raised.value.code == -32602


async def test_a_proxys_name_is_accepted_and_no_other(url):
    for name in ("mcp.example.test", "MCP.example.test:8443"):
        async with over_http(url, headers={"Host": name, "Origin": f"https://{name}"}) as client:
            assert "42" in text(await client.call_tool("execute_code", {"code": "6 * 7"}))
    for headers, status in (({"Host": "other.example.test"}, 421), ({"Origin": "https://other.example.test"}, 403)):
        reply = httpx2.post(url, json={}, headers={"Authorization": "Bearer ann", **headers}, trust_env=False)
        assert reply.status_code == status


@pytest.mark.parametrize(
    ("flags", "advice"), [(PROXY, "only with --http"), (["--http", "--public-host=https://a.test"], "no scheme")]
)
def test_a_proxys_name_that_would_do_nothing_is_refused(flags, advice):
    with started(*flags) as process:
        assert advice in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode


def test_a_token_is_given_or_from_the_environment_or_new(monkeypatch, capsys):
    monkeypatch.setenv("KERNELEXEC_TOKEN", "ann\n")
    assert Tokens.choose().scope_of("ann") == Tokens(["bob", "ann"]).scope_of("ann") is not None
    assert Tokens.choose(["bob"]).scope_of("ann") is None
    monkeypatch.delenv("KERNELEXEC_TOKEN")
    assert Tokens.choose().scope_of(capsys.readouterr().err.split()[-1])
    with pytest.raises(OptionError, match="Invalid token"):
        Tokens.choose([""])


async def test_sessions_outlast_the_server_with_a_state_dir(tmp_path):
    for code in ("saved = 88\nsaved", "saved"):
        async with over_stdio("--state-dir", tmp_path) as client:
            assert "88" in text(await client.call_tool("execute_code", {"code": code}))


@pytest.mark.parametrize(("stop", "exit_code"), [(None, 0), (signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_stopping_in_a_cell_leaves_nothing(stop, exit_code, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    cell = {"name": "execute_code", "arguments": {"code": f"print('begun')\n{HANG}"}, "_meta": {"progressToken": 1}}
    with started(env=os.environ | {"TMPDIR": str(scratch)}) as process:
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": cell},
        ):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)
        while json.loads(process.stdout.readline()).get("params", {}).get("message") != "begun":
            pass
        children = psutil.Process(process.pid).children(recursive=True)
        assert children
        assert list(scratch.iterdir())
        process.send_signal(stop) if stop else process.stdin.close()
        assert process.wait(PATIENCE) == exit_code
        assert process.stderr.read() == ""
    wait_until(lambda: not any(child.is_running() for child in children))
    assert list(scratch.iterdir()) == []


async def test_a_slow_cell_is_answered_early_and_can_be_stopped():
    async with over_stdio("--max-timeout", 900, "--answer-after", 0.5) as client:
        reply = await client.call_tool("execute_code", {"code": HANG, "timeout": 900})
        assert "still running" in reply.content[0].text and not reply.is_error
        reply = await client.call_tool("execute_code", {"action": "stop"})
        assert "Interrupted" in reply.content[0].text
