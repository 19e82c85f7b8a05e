"""Three servers behind nginx, on hosts that share no folder."""

import pytest

from kernelexec import KernelError, RemoteCodeExecutor, Share
from servers.serving import running_server
from soak.fleet import services
from soak.fleet.chats import Crowd, require_none_ran_twice
from soak.fleet.network import BUCKET, PATIENCE_SECONDS, PROXY
from soak.fleet.services import LEDGER, TOKEN
from support import HANG, numbers, printed, run_ok, running, told, wait_until

pytestmark = [pytest.mark.isolated, pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def fleet(hosts):
    with services.servers(hosts, f"s3://{services.BUCKET_NAME}/fleet") as started:
        yield started


@pytest.fixture
def executor(fleet, proxy):
    for server in fleet:
        for path in server.ledger.iterdir():
            path.unlink()
    with RemoteCodeExecutor(proxy, TOKEN, retry_timeout=PATIENCE_SECONDS) as opened:
        yield opened


def home_of(session, fleet):
    """Returns the server that has a session, once its bucket has all of it."""
    run_ok(session, "x = 1; open('f', 'w').write('1')")
    session.hibernate()
    run_ok(session, f"open('{LEDGER}/here', 'w').close()")
    return next(server for server in fleet if (server.ledger / "here").exists())


def test_in_a_rolling_restart_no_call_fails_and_no_cell_runs_twice(executor, fleet):
    with Crowd(executor, 6, seed=1) as crowd:
        crowd.wait_for_all(PATIENCE_SECONDS)
        for server in fleet:
            server.stop()
            crowd.wait_for_all(PATIENCE_SECONDS)
            server.start()
        crowd.wait_for_all(PATIENCE_SECONDS)
    assert [chat.failures for chat in crowd.chats if chat.failures] == []
    assert crowd.tally.keys() == {"calls", "state kept"}
    assert require_none_ran_twice(server.ledger for server in fleet) == crowd.tally["calls"]


def test_a_killed_servers_cell_is_not_run_again_and_its_session_goes_on(executor, fleet):
    home = home_of(session := executor.session("killed"), fleet)
    with running(session, f"open('{LEDGER}/once', 'a').write('x')\n{HANG}") as cell:
        wait_until(lambda: (home.ledger / "once").exists())
        home.kill()
        with pytest.raises(KernelError, match="may or may not"):
            cell.result()
    result = run_ok(session, "x, open('f').read()")
    assert (result.output, result.state) == ("(1, '1')\n", "lost")
    assert set(numbers(told(result, "not_saved"))) <= {1, 2}
    assert [server for server in fleet if (server.ledger / "once").exists()] == [home]
    home.start()


@pytest.mark.parametrize("fault", ["cut off", "paused"])
def test_a_server_that_comes_back_does_not_answer_from_its_old_copy(executor, fleet, fault):
    home = home_of(executor.session(fault), fleet)
    other = next(server for server in fleet if server is not home)
    with home.host.cut_off(BUCKET, PROXY) if fault == "cut off" else home.paused():
        # nginx takes a paused server for a slow one.
        with RemoteCodeExecutor(other.url, TOKEN, retry_timeout=PATIENCE_SECONDS) as direct:
            result = run_ok((executor if fault == "cut off" else direct).session(fault), "x += 1; x")
        assert (result.output, result.state) == ("2\n", "lost")
    with RemoteCodeExecutor(home.url, TOKEN, retry_timeout=PATIENCE_SECONDS) as direct:
        result = run_ok(direct.session(fault), "x")
    assert result.output == "2\n" and "took the session over" in told(result, "lost")


def test_an_interrupt_and_a_tool_reach_the_sessions_server(fleet, proxy):
    with RemoteCodeExecutor(proxy, TOKEN, tools={"double": lambda n: 2 * n}) as executor:
        for number in range(4):
            session = executor.session(f"routed {number}")
            assert printed(session, "double(21)") == "42"
            with running(session) as cell:
                session.interrupt()
                assert cell.result().status == "interrupted"
        assert executor.execute("double(2)")["output"] == "4\n"


def test_a_session_from_the_bucket_gets_only_what_this_server_allows(url, tmp_path):
    (tmp_path / "secret").write_text("x")
    with (
        running_server("--state-dir", url, "--share", f"files={tmp_path}") as generous,
        running_server("--state-dir", url) as strict,
    ):
        for server, mounts in ((generous, [Share(name="files", target="/data")]), (strict, None)):
            with RemoteCodeExecutor(server.url, server.token) as executor:
                seen = printed(executor.session("s", mounts=mounts), "import os; os.path.exists('/data/secret')")
            assert seen == str(server is generous)
