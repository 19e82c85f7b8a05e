"""Pausing, when a client asks and at a sandbox's timeout."""

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from servers.serving import running_server
from servers.test_e2b import at
from support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

RESUMING = {"on_timeout": "pause", "auto_resume": True}


def is_paused(sandbox):
    return sandbox.get_info().state == e2b.SandboxState.PAUSED


def time_out(sandbox):
    sandbox.set_timeout(0)
    wait_until(lambda: is_paused(sandbox))


def wait_for_hibernation(api, sandbox):
    wait_until(lambda: api.get(f"/v1/sessions/{sandbox.sandbox_id}").json()["status"] == "stopped")


def test_a_timeout_hibernates_and_connect_resumes(native_server, api):
    with Sandbox.create(lifecycle={"on_timeout": "pause"}, timeout=3600, **at(native_server)) as sandbox:
        info = sandbox.get_info()
        assert (info.end_at - info.started_at).total_seconds() == pytest.approx(3600, abs=60)
        context = sandbox.create_code_context()
        sandbox.run_code("x = 1; open('a', 'w').write('kept')")
        sandbox.run_code("x = 2", context=context)
        time_out(sandbox)
        wait_for_hibernation(api, sandbox)
        with pytest.raises(e2b.TimeoutException, match="paused"):
            sandbox.run_code("x")
        sandbox.connect()
        found = [sandbox.run_code("f'{x} {open(\"a\").read()}'", context=each).text for each in (None, context)]
        assert found == ["1 kept", "2 kept"]
        time_out(sandbox)
    assert api.get(f"/v1/sessions/{sandbox.sandbox_id}").status_code == 404


def test_only_a_call_with_the_token_resumes(native_server, api):
    with Sandbox.create(lifecycle=RESUMING, **at(native_server)) as parent:
        parent.run_code("x = 42")
        (sandbox,) = parent.fork()
    time_out(sandbox)
    wrong = {"X-Access-Token": parent._envd_access_token}
    assert api.get("/health", headers=wrong).status_code == 502
    assert api.get("/health", headers=wrong | {"E2b-Sandbox-Id": sandbox.sandbox_id}).status_code == 401
    assert is_paused(sandbox)
    assert (sandbox.run_code("x").text, is_paused(sandbox), sandbox.kill()) == ("42", False, True)


def test_a_sandbox_that_would_resume_waits_for_its_calls(native_server):
    with (
        Sandbox.create(lifecycle=RESUMING, **at(native_server)) as busy,
        Sandbox.create(lifecycle=RESUMING, **at(native_server)) as idle,
    ):
        command = busy.commands.run("cat", background=True, stdin=True, timeout=250)
        busy.set_timeout(0)
        time_out(idle)
        assert not is_paused(busy)
        command.close_stdin()
        assert command.wait().exit_code == 0
        wait_until(lambda: is_paused(busy))
        busy.commands.run("sleep 600", background=True, timeout=0).disconnect()
        time_out(busy)


def test_a_pause_without_memory_keeps_the_files_alone(native_server, api):
    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
    with Sandbox.create(lifecycle=lifecycle, envs={"A": "1"}, **at(native_server)) as sandbox:
        sandbox.files.write("a", "kept")
        for pause in (lambda: time_out(sandbox), lambda: sandbox.pause(mode="filesystem")):
            sandbox.run_code("x = 1")
            pause()
            wait_for_hibernation(api, sandbox)
            assert sandbox.connect().run_code("x").error.name == "NameError"
            assert sandbox.commands.run("cat a; echo $A").stdout == "kept1\n"


def test_a_sandbox_that_times_out_while_no_server_runs_is_kept(tmp_path):
    with running_server("--state-dir", tmp_path) as server:
        sandbox = Sandbox.create(lifecycle=RESUMING, **at(server))
        sandbox.run_code("x = 42")
        command = sandbox.commands.run("cat", background=True, stdin=True, timeout=250)  # It holds off the pause.
        sandbox.set_timeout(0)
    command.disconnect()
    with running_server("--state-dir", tmp_path, "--port", server.url.rpartition(":")[2]):
        wait_until(lambda: is_paused(sandbox))
        assert sandbox.run_code("x").text == "42"


def test_a_snapshot_needs_no_state_dir(native_server):
    with Sandbox.create(**at(native_server)) as source:
        source.run_code("x = 42; open('a', 'w').write('kept')")
        snapshot = source.create_snapshot().snapshot_id
    with Sandbox.create(snapshot, lifecycle=RESUMING, **at(native_server)) as copy:
        time_out(copy)
        assert (copy.run_code("x").text, copy.files.read("a")) == ("42", "kept")
    assert Sandbox.delete_snapshot(snapshot, **at(native_server))
