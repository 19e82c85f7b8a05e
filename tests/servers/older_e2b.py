"""Programs for E2B's older clients, which test_e2b_older.py runs by name. They find the server in the environment."""

import asyncio
import io
import os
import socket
import sys

import e2b
import e2b_code_interpreter
import httpx
import pytest
from e2b import Sandbox

from support import wait_until


def state_of(sandbox_id):
    return Sandbox.get_info(sandbox_id).state.value


def time_out(sandbox_id):
    Sandbox.set_timeout(sandbox_id, 0)
    wait_until(lambda: state_of(sandbox_id) == "paused")


def commands_and_files():
    with Sandbox.create(envs={"A": "1"}, metadata={"for": "older"}, timeout=3600) as made:
        info = made.get_info()
        assert (info.allow_internet_access, info.lifecycle) == (False, {"on_timeout": "kill", "auto_resume": False})
        listed = Sandbox.list(e2b.SandboxQuery(metadata={"for": "older"})).next_items()
        assert [each.sandbox_id for each in listed] == [made.sandbox_id]
        sandbox = Sandbox.connect(made.sandbox_id)
        sandbox.files.make_dir("d")
        watch = sandbox.files.watch_dir("d")
        sandbox.files.write("d/a", "é")
        assert watch.get_new_events()[0].name == "a"
        sandbox.files.write_files([{"path": "b", "data": b"\xff"}, {"path": "c", "data": io.BytesIO(b"c")}])
        assert sandbox.commands.run("cat a; echo $A", cwd="/home/user/d").stdout == "é1\n"
        assert [each.name for each in sandbox.files.list("~")] == ["b", "c", "d"]
        assert (sandbox.files.read("b", "bytes"), httpx.get(sandbox.download_url("c")).text) == (b"\xff", "c")
        with pytest.raises(e2b.CommandExitException, match="code 3"):
            sandbox.commands.run("exit 3")
        with pytest.raises(e2b.FileNotFoundException):
            sandbox.files.get_info("absent")
        terminal = sandbox.pty.create(e2b.PtySize(rows=30, cols=100))
        sandbox.pty.send_stdin(terminal.pid, b"stty size > size; exit\n")
        assert (terminal.wait().exit_code, sandbox.files.read("size")) == (0, "30 100\n")
        assert sandbox.get_metrics()[-1].disk_used
        snapshot = sandbox.create_snapshot().snapshot_id
        sandbox.pause()
        assert (sandbox.is_running(), sandbox.connect().files.read("c")) == (False, "c")
    assert not sandbox.is_running()
    with Sandbox.create(snapshot) as copy:
        assert copy.files.read("d/a") == "é"
    assert Sandbox.delete_snapshot(snapshot)

    for resumes in (False, True):
        with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": resumes}) as sandbox:
            time_out(sandbox.sandbox_id)
            assert sandbox.is_running() == resumes
    for options, reason in (({"secure": False}, "needs its token"), ({"mcp": {"exa": {}}}, "mcp")):
        with pytest.raises(e2b.SandboxException, match=reason):
            Sandbox.create(**options)


def code_goes_nowhere_else():
    with pytest.raises(e2b.SandboxException, match=r"E2B's own hosts.*2\.9\.2"):
        e2b_code_interpreter.Sandbox.create()

    looked_up, look_up = set(), socket.getaddrinfo
    socket.getaddrinfo = lambda host, *more, **named: looked_up.add(host) or look_up(host, *more, **named)
    # The server cannot tell these from clients that it serves.
    with e2b_code_interpreter.Sandbox.create("base") as made:
        del os.environ["E2B_SANDBOX_URL"]
        for sandbox in (made, e2b_code_interpreter.Sandbox.connect(made.sandbox_id)):
            with pytest.raises(httpx.ConnectError):
                sandbox.run_code("private")
        with pytest.raises(httpx.ConnectError):
            sandbox.files.write("a", "private")
    assert {host.rpartition(".")[2] for host in looked_up - {"127.0.0.1"}} == {"invalid"}


async def openai_agents():
    from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
    from agents.sandbox import Manifest
    from agents.sandbox.entries import File

    client, manifest = E2BSandboxClient(), Manifest(entries={"d/in.txt": File(content=b"given")})
    with pytest.raises(e2b.SandboxException, match='sandbox_type="e2b"'):
        await client.create(options=E2BSandboxClientOptions("e2b_code_interpreter"))
    async with await client.create(manifest=manifest, options=E2BSandboxClientOptions("e2b")) as session:
        assert (await session.exec("cat d/in.txt; python -c 'print(6 * 7)'")).stdout == b"given42\n"
        await session.write("out.txt", io.BytesIO(b"kept"))
        await asyncio.to_thread(time_out, session.state.sandbox_id)
        assert (await session.read("out.txt")).read() == b"kept"
        archive = await session.persist_workspace()
    async with await client.create(options=E2BSandboxClientOptions("e2b", pause_on_exit=True)) as session:
        await session.hydrate_workspace(archive)
    assert state_of(session.state.sandbox_id) == "paused"
    async with await client.resume(session.state) as resumed:
        assert (await resumed.exec("cat out.txt d/in.txt")).stdout == b"keptgiven"
    assert Sandbox.kill(session.state.sandbox_id)


if __name__ == "__main__":
    assert e2b.__file__.startswith(os.environ["PYTHONPATH"].split(os.pathsep)[0])
    if unfinished := globals()[sys.argv[1]]():
        asyncio.run(unfinished)
