"""The vendors' executors, through their official clients, against our server with a stock ipykernel."""

import asyncio
import base64
import io
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from google.oauth2.credentials import Credentials

from kernelexec import (
    CodeExecutorContext,
    E2BCodeExecutor,
    KernelStartError,
    OptionError,
    PathError,
    UnsupportedError,
    UnsupportedLanguageError,
    VariableError,
    VertexAiCodeExecutor,
    WorkspaceError,
    WorkspaceFileNotFoundError,
    executor_from_env,
)
from kernelexec.adapters import agkit
from kernelexec.operations.files import PART_BYTES
from servers.serving import running_server
from support import kinds, numbers

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


def connect(vendor, url, token, **options):
    if vendor == "e2b":
        return E2BCodeExecutor(token, api_url=url, sandbox_url=url, **options)
    credentials = Credentials(token=token)
    return VertexAiCodeExecutor("p", "us-central1", credentials=credentials, http_options={"base_url": url}, **options)


def sandbox_path(executor, session_id):
    name = executor.manager._handle.pool.open_sessions[session_id]._guest.sandbox.name
    return f"/sandboxes/{name}" if isinstance(executor, E2BCodeExecutor) else f"/v1beta1/{name}"


@pytest.fixture(scope="module")
def server():
    with running_server("--kernel", "python3") as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with server.client() as client:
        client.headers["X-API-Key"] = server.token
        yield client


@pytest.fixture(scope="module", params=["e2b", "vertex"])
def vendor(request):
    return request.param


@pytest.fixture(scope="module")
def executor(vendor, server):
    with connect(vendor, server.url, server.token, max_output=2000, env={"REGION": "north"}) as opened:
        yield opened


@pytest.fixture
def session(executor):
    return executor.session("shared")


@pytest.fixture
def nowhere():
    """A URL on a port of ours that takes no connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_cell_gives_our_result(executor):
    printed = []
    code = "import os, sys\nimport glob\nn = 6\nprint('\\x1b[1m' + os.environ['REGION'] + os.environ['ONCE'])\n"
    code += "print('careful', file=sys.stderr)\nn * 7"
    context = CodeExecutorContext("shared")
    result = executor.execute(code, "python", context, env={"ONCE": "!"}, on_stdout=printed.append)
    assert (result["status"], result["exit_code"], result["state"]) == ("ok", 0, "kept")
    assert (result["output"], result["errors"], "".join(printed)) == ("north!\n42\n", "careful\n", "north!\n")
    assert [(each["name"], each["change"]) for each in result["variables"]] == [("n", "created")]
    later = executor.execute("print('x' * 9000)\nn, 'ONCE' in os.environ, glob.glob('_*')", "python", context)
    assert later["output"][-15:] == "(6, False, [])\n"
    assert later["truncated"]
    assert len(later["output"]) <= 2000


def test_failures_are_results(session):
    failed = session.run("kept = 1\n\n1 / 0")
    assert (failed.status, failed.exit_code, failed.error.name) == ("error", 1, "ZeroDivisionError")
    assert failed.errors.splitlines()[1:3] == [
        f'  File "<cell {failed.execution_count}>", line 3, in <module>',
        "    1 / 0",
    ]
    assert session.run("def (").error.name == "SyntaxError"
    assert session.run("exit(3)").exit_code == 3
    stopped = session.run("print('begun')\nwhile True: pass", timeout=2)
    assert (stopped.status, stopped.exit_code, stopped.state, stopped.stdout) == ("timeout", 124, "kept", "begun\n")
    assert session.run("import asyncio\nawait asyncio.sleep(0, kept)").output == "1\n"


def test_seeds_and_variables(executor, session):
    def context():
        return CodeExecutorContext("shared", {"prices": [Decimal("1.5")], "text": "'\"\n{x}"})

    executor.execute("prices.append(text)", "python", context())
    again = context()
    executor.execute("class Own: pass\nown = Own()", "python", again)
    assert again.get_variable("prices") == [Decimal("1.5"), "'\"\n{x}"]
    assert again.get_variable("absent", 7) == 7
    with pytest.raises(VariableError, match="'own' cannot be read"):
        again.get_variable("own")
    session.set_variable("limit", 3)
    listed = {each.name: each.type for each in session.variables()}
    assert listed["limit"] == "int"
    assert not {"In", "exit", "get_ipython"} & listed.keys()


def test_a_stream_of_several_parts_travels_whole(executor):
    content, copy = bytes(PART_BYTES + 1), io.BytesIO()
    with executor.session("streams") as session:
        session.write_file("large", io.BytesIO(content))
        assert session.download_file("large", copy) == len(content) and copy.getvalue() == content


def test_files(executor):
    session = executor.session("files")
    session.write_file("old.txt", "old")
    code = "import os\nos.remove('old.txt')\nos.chdir('in')\nopen('b.txt', 'w').write(open('a b.txt').read() * 2)"
    result = session.run(code, input_files={"in/a b.txt": "é"})
    twice = "éé".encode()
    changes = [(each.path, each.change, each.data) for each in result.files]
    assert changes == [("in/b.txt", "created", base64.b64encode(twice).decode()), ("old.txt", "deleted", None)]
    assert session.read_file("in/b.txt") == twice
    assert [each.path for each in session.list_files()] == ["in/a b.txt", "in/b.txt"]
    with pytest.raises(WorkspaceFileNotFoundError):
        session.read_file("old.txt")
    with pytest.raises(WorkspaceError, match="Cannot write 'in'"):
        session.write_file("in", "")
    with pytest.raises(PathError):
        session.write_file("../out", "")


def test_a_listing_is_whole_or_says_what_it_lacks(executor):
    with executor.session("many") as session:
        result = session.run("import os; os.mkdir('d')\nfor n in range(10_050): open(f'd/{n}', 'w').close()")
        assert {10_000, 1_000} <= set(numbers(" ".join(result.notices)))
        assert len(session.list_files()) == 10_050


def test_more_files_than_a_vendor_returns_are_no_crash(executor):
    with executor.session("crowded") as session:
        result = session.run("for n in range(1050): open(f'-{n}', 'w').close()\nn")
        assert (result.status, result.state, result.output.split()[-1]) == ("ok", "kept", "1049")


def test_a_chart_is_one_image(session):
    result = session.run("import matplotlib.pyplot as plt\nplt.bar(['a', 'b'], [1, 2])\nplt.show()")
    assert ([image.mime_type for image in result.images], result.files) == (["image/png"], [])


def test_a_dead_kernel_is_reported_and_the_cell_is_not_repeated(executor, session):
    context = CodeExecutorContext("shared", {"seed": 5})
    code = "import os\nwith open(runs, 'a') as file: file.write('x')\nos._exit(1)"
    session.run("import os\nopen('runs', 'w').close()\nruns = os.path.abspath('runs')")
    (path,) = (each.path for each in session.list_files() if each.path.endswith("runs"))
    died = executor.execute(code, "python", context)
    assert (died["status"], died["state"]) == ("crashed", "lost")
    assert executor.execute("seed, 'runs' in dir()", "python", context)["output"] == "(5, False)\n"
    assert session.read_file(path) == b"x"


def test_an_expired_sandbox_is_replaced_and_said_to_be(executor, http):
    context = CodeExecutorContext("shared", {"seed": 5})
    executor.execute("made = 1", "python", context)
    http.delete(sandbox_path(executor, "shared")).raise_for_status()
    result = executor.execute("seed, 'made' in dir(), __import__('os').environ['REGION']", "python", context)
    assert (result["output"], result["state"]) == ("(5, False, 'north')\n", "lost")
    assert kinds(result)[0] == "lost"
    assert executor.execute("", "python", context)["state"] == "kept"


def test_deleting_a_session_deletes_its_sandbox(executor, session, http):
    session.list_files()
    path = sandbox_path(executor, "shared")
    assert http.get(path).status_code == 200
    executor.manager.delete("shared")
    assert http.get(path).status_code == 404


def test_what_a_vendor_cannot_do_is_refused_by_name(vendor, executor, session, nowhere):
    for option in ("max_memory", "working_directory", "state_dir", "undo_depth", "network", "tools"):
        with pytest.raises(OptionError, match=f"cannot honour the option '{option}'"):
            connect(vendor, nowhere, "dummy", **{option: None})
    with pytest.raises(UnsupportedError, match="atomic"):
        session.run("1", atomic=True)
    with pytest.raises(UnsupportedError, match="table_rows"):
        session.run("1", table_rows=5)
    with pytest.raises(UnsupportedError, match="undo"):
        session.undo()
    for name in ("command", "file_info", "table"):
        with pytest.raises(UnsupportedError, match=rf"support {name}\(\)"):
            getattr(session, name)("ls")
    with pytest.raises(UnsupportedLanguageError, match="bash"):
        session.run("ls", "bash")


def test_failures_of_the_service_name_their_cause(vendor, server, nowhere):
    with connect(vendor, server.url, "wrong") as executor, pytest.raises(KernelStartError, match=r"401|Unauth"):
        executor.execute("1")
    with connect(vendor, nowhere, "dummy") as executor, pytest.raises(KernelStartError, match=r"(?i)connect"):
        executor.execute("1")


def test_sandboxes_are_deleted_at_exit(vendor, server, http):
    script = (
        "import sys, kernelexec, google.oauth2.credentials as auth\n"
        "vendor, url, token = sys.argv[1:]\n"
        "if vendor == 'e2b': executor = kernelexec.E2BCodeExecutor(token, api_url=url, sandbox_url=url)\n"
        "else: executor = kernelexec.VertexAiCodeExecutor(\n"
        "    'p', 'us-central1', credentials=auth.Credentials(token=token), http_options={'base_url': url})\n"
        "executor.session('s').list_files()\n"
        "print(executor.manager._handle.pool.open_sessions['s']._guest.sandbox.name)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, vendor, server.url, server.token], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    name = done.stdout.strip()
    path = f"/sandboxes/{name}" if vendor == "e2b" else f"/v1beta1/{name.partition('/sandboxEnvironments')[0]}"
    assert http.get(path).status_code == 404


def test_e2b_streams_interrupts_and_renews(server, http):
    with connect("e2b", server.url, server.token, ttl=50) as executor:
        session, began = executor.session("s"), datetime.now(UTC)
        code = "import time\nprint('begun', flush=True)\ntime.sleep(50)"
        result = executor.execute(code, "python", CodeExecutorContext("s"), on_stdout=lambda _: session.interrupt())
        ends = datetime.fromisoformat(http.get(sandbox_path(executor, "s")).json()["endAt"])
    assert ends > began + timedelta(seconds=50 + 60)
    assert (result["status"], result["state"], result["stdout"].strip()) == ("interrupted", "kept", "begun")


def test_e2b_reports_a_sandbox_that_is_killed_during_a_cell(server, http):
    with connect("e2b", server.url, server.token) as executor:
        code = "import time\nprint('begun', flush=True)\ntime.sleep(50)"
        context = CodeExecutorContext("s")
        result = executor.execute(code, "python", context, on_stdout=lambda _: http.delete(sandbox_path(executor, "s")))
        assert (result["status"], result["state"]) == ("crashed", "lost")
        assert executor.execute("1", "python", context)["output"] == "1\n"


def test_agkit_uses_e2b_when_given_a_key(server):
    async def main():
        urls = {"api_url": server.url, "sandbox_url": server.url}
        async with agkit.BuiltInCodeExecutor(api_key=server.token, **urls) as tool:
            assert isinstance(tool.executor, E2BCodeExecutor)
            return await tool.execute({"code": "print(6 * 7)\n!exit 3"})

    result = asyncio.run(main())
    assert (result.success, result.data.stdout) == (False, "42\n")
    assert "exited with code 3" in result.error


def test_sandbox_env_reads_the_vendors_variables(monkeypatch, nowhere):
    google = {"credentials": Credentials(token="dummy"), "http_options": {"base_url": nowhere}}
    monkeypatch.setenv("E2B_API_URL", nowhere)
    monkeypatch.setenv("E2B_SANDBOX_URL", nowhere)
    for name, variable, options, kind in (
        ("e2b", "E2B_API_KEY", {}, E2BCodeExecutor),
        ("vertex", "GOOGLE_CLOUD_PROJECT", google, VertexAiCodeExecutor),
    ):
        monkeypatch.setenv("SANDBOX_ENV", name)
        monkeypatch.delenv(variable, raising=False)
        with pytest.raises(OptionError, match=variable):
            executor_from_env(**options)
        monkeypatch.setenv(variable, "dummy")
        with executor_from_env(**options) as executor:
            assert isinstance(executor, kind)


def test_javascript_and_the_executors_env(vendor, executor, javascript):
    with executor.session("javascript") as session:
        if vendor == "vertex":
            with pytest.raises(UnsupportedError, match="leave out env"):
                session.run("1", "js")
        else:
            assert session.run("console.log(process.env.REGION)", "js").stdout == "north\n"


def test_javascript_keeps_state_and_returns_files_and_errors(vendor, server, javascript):
    with connect(vendor, server.url, server.token) as executor:
        session = executor.session("s")
        session.run("kept = 1")
        code = "var fs = require('fs'), n = Number(fs.readFileSync('in.txt')); fs.writeFileSync('out.txt', 'made')"
        first = session.run(code, "javascript", input_files={"in.txt": "41"})
        assert [(each.path, base64.b64decode(each.data)) for each in first.files] == [("out.txt", b"made")]
        assert session.run("console.log(n + 1)", "js").stdout == "42\n"
        failed = session.run("throw new RangeError('far')", "js")
        assert failed.status == "error" and "RangeError: far" in failed.errors
        stopped = session.run("while (true) {}", "js", timeout=1)
        assert (stopped.status, stopped.state) == ("timeout", "kept" if vendor == "e2b" else "lost")
        assert session.run("console.log(typeof n)", "js").stdout == ("number\n" if vendor == "e2b" else "undefined\n")
        assert session.get_variable("kept") == 1
        with pytest.raises(UnsupportedError, match="only Python's variables"):
            session.get_variable("n", language="js")
