"""Ray on hosts that share no folder, so that a lost node's sessions can come only from the bucket."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelexec import Mount, RayCodeExecutor
from soak.fleet.network import BUCKET, PROXY, wait_for_port
from soak.fleet.services import LEDGER, kill_family
from support import HANG, numbers, printed, run_ok, running, told, wait_until

pytestmark = [pytest.mark.isolated, pytest.mark.slow, pytest.mark.timeout(900)]

HEAD = f"{PROXY}:6379"
START = [Path(sys.executable).with_name("ray"), "start", "--block", "--object-store-memory", 80 * 2**20]
START += ["--include-log-monitor=false", "--disable-usage-stats"]


@pytest.fixture
def nodes(hosts, root, monkeypatch):
    """A head with no CPU outside the hosts, and a node on each of them."""

    def start(command, address):
        process = subprocess.Popen([*map(str, command), "--node-ip-address", address], stdin=subprocess.DEVNULL)
        stack.callback(kill_family, process)
        return process

    (home := root / "head").mkdir()
    for folder in (home, *(host.folder for host in hosts)):
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # Or Ray asks which cloud it is on.
        (folder / Path(LEDGER).name).mkdir(exist_ok=True)
    for name, value in {"HOME": home, "RAY_AUTH_MODE": "disabled", "RAY_worker_niceness": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Or under `uv run`, each worker would install afresh.
    monkeypatch.setenv("RAY_raylet_start_wait_time_s", "120")
    import ray  # It reads its settings now.

    with contextlib.ExitStack() as stack:
        flags = ["--head", "--num-cpus=0", "--include-dashboard=false", "--no-monitor", "--temp-dir", home]
        wait_for_port(PROXY, 6379, start([*START, *flags], PROXY))
        started = {host: start(host.command(*START, "--address", HEAD, "--num-cpus=1"), host.address) for host in hosts}
        wait_until(lambda: list(home.glob("session_latest/sockets/raylet")))
        ray.init(HEAD, _node_ip_address=PROXY, log_to_driver=False)
        stack.callback(ray.shutdown)
        wait_until(lambda: len(ray.nodes()) == 4)
        yield started


def test_a_lost_nodes_sessions_wake_on_another(nodes, url):
    def host_of(session):
        name = os.urandom(8).hex()
        run_ok(session, f"open('{LEDGER}/{name}', 'w').close()")
        return name, next(host for host in nodes if (host.folder / Path(LEDGER).name / name).exists())

    options = {"state_dir": url, "mounts": [Mount(path=LEDGER, writable=True)], "preload": [], "timeout": 300}
    with RayCodeExecutor(cluster_timeout=120, **options) as executor:
        session = executor.session("s")
        run_ok(session, "x = 0; open('f', 'w').write('kept')")
        lost = set()
        for turn, fault in enumerate(["killed", "cut off"], 1):
            session.hibernate()
            name, host = host_of(session)
            assert host not in lost
            with contextlib.ExitStack() as lasting:
                with running(session, f"open('{LEDGER}/{name}', 'a').write('x')\n{HANG}") as cell:
                    wait_until((host.folder / Path(LEDGER).name / name).read_text)
                    if fault == "killed":
                        kill_family(nodes[host])
                    else:
                        lasting.enter_context(host.cut_off(PROXY, BUCKET))
                    result = cell.result()
                assert (result.status, result.state, result.error.name) == ("crashed", "lost", "NodeLost")
                result = run_ok(session, "x += 1; x, open('f').read()")
                assert (result.output, result.state) == (f"({turn}, 'kept')\n", "lost")
                assert numbers(told(result, "not_saved"))
            ledgers = [each.folder / Path(LEDGER).name / name for each in nodes]
            assert [each.read_text() for each in ledgers if each.exists()] == ["x"]
            lost.add(host)
        assert printed(session, "x") == "2"
