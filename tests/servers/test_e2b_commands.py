"""E2B's `commands` and `pty`, through its client."""

import asyncio
import json

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from servers.test_e2b import at
from support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


@pytest.fixture(scope="module")
def sandbox(native_server):
    with Sandbox.create(envs={"A": "1", "B": "2"}, timeout=3600, **at(native_server)) as made:
        yield made


def test_a_command_shares_files_packages_and_environment_with_cells(sandbox):
    sandbox.files.write("d/a", "é")
    done = sandbox.commands.run("cat a -; echo $A$B >&2", cwd="/home/user/d", envs={"B": "3"})
    assert (done.stdout, done.stderr, done.exit_code, done.error) == ("é", "13\n", 0, None)
    assert sandbox.commands.run("python -c 'import pandas; print(1)'").stdout == "1\n"
    assert sandbox.commands.run("yes é | head -n 4000000").stdout == "é\n" * 4_000_000


def test_failures(sandbox):
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("echo no >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.SandboxException, match="absent"):
        sandbox.commands.run("true", cwd="absent")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 200", timeout=0.5)
    wait_until(lambda: not sandbox.commands.list())


def test_a_background_command_can_be_listed_fed_and_rejoined(sandbox):
    started = sandbox.commands.run("cat", background=True, stdin=True, envs={"C": "4"})
    (listed,) = (each for each in sandbox.commands.list() if each.pid == started.pid)
    assert (listed.cmd, listed.args, listed.envs) == ("/bin/bash", ["-l", "-c", "cat"], {"C": "4"})
    started.send_stdin("one")
    assert next(iter(started))[0] == "one"
    started.disconnect()
    again = sandbox.commands.connect(started.pid)
    sandbox.commands.stream_input(started.pid, ["two", b"three"])
    again.close_stdin()
    assert again.wait().stdout == "twothree"
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(started.pid)


def test_kill(sandbox):
    started = sandbox.commands.run("sleep 200", background=True)
    assert started.kill()
    with pytest.raises(e2b.CommandExitException):
        started.wait()
    assert not started.kill()


def test_a_terminal(sandbox):
    shown = bytearray()
    terminal = sandbox.pty.create(e2b.PtySize(rows=30, cols=100))

    def resize_once(output):
        if b"30 100" not in shown and b"30 100" in shown + output:
            sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=40, cols=120))
            sandbox.pty.send_stdin(terminal.pid, b"stty size; exit 0\n")
        shown.extend(output)

    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    assert terminal.wait(on_pty=resize_once).exit_code == 0
    assert b"40 120" in shown


def test_the_async_client_runs_a_command_beside_a_cell(native_server, sandbox):
    async def main():
        same = await AsyncSandbox.connect(sandbox.sandbox_id, **at(native_server))
        code = "import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\n42"
        return await same.run_code(code, on_stdout=lambda _: same.commands.run("touch go"))

    assert asyncio.run(main()).text == "42"


@pytest.mark.parametrize("body", [b"", b"\0\0\0\0\x09{}", b"\0\0\0\0\x02{}", b"\1\0\0\0\x02{}"])
def test_a_malformed_message_is_refused(api, sandbox, body):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    headers["Content-Type"] = "application/connect+json"
    ending = json.loads(api.post("/process.Process/Start", content=body, headers=headers).content[5:])
    assert ending["error"]["message"]
    wrong = headers | {"X-Access-Token": "x"}
    assert api.post("/process.Process/Start", content=body, headers=wrong).status_code == 401
