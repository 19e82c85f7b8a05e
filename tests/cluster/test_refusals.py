"""No cluster, a wrong one, unfit nodes, and no room."""

import http.server
import os
import socket
import subprocess
import sys
import threading

import pytest

from cluster.clusters import Node
from kernelexec import KernelStartError, LimitError, OptionError, RayCodeExecutor
from support import run_ok

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

# In a process of its own, which has not joined the tests' cluster.
DRIVER = """
import functools, os, sys, kernelexec
cluster = os.environ.pop("RAY_ADDRESS")
# Ray prints the whole cluster's warnings in every driver.
print, sys.stdout = functools.partial(print, file=sys.stdout), sys.stderr

def attempt(action):
    try:
        action()
    except kernelexec.KernelExecError as error:
        print(type(error).__name__, error)

print("ray" in sys.modules)
attempt(kernelexec.RayCodeExecutor)
for address in sys.argv[1:]:
    attempt(lambda: kernelexec.RayCodeExecutor(address, cluster_timeout=2).execute("1"))
import ray
print(ray.is_initialized())
ray.init(cluster, log_to_driver=False)
executor = kernelexec.RayCodeExecutor()
print(executor.execute("'joined'")["output"].strip())
ray.shutdown()
attempt(lambda: executor.execute("1"))
print(ray.is_initialized())
"""


def test_only_a_cluster_that_runs_is_joined_and_none_is_started():
    with (
        socket.socket() as closed,
        socket.create_server(("127.0.0.1", 0)) as silent,
        http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web,
    ):
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=web.handle_request, daemon=True).start()
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, silent, web.socket)]
        done = subprocess.run([sys.executable, "-c", DRIVER, *addresses], capture_output=True, text=True)
    unreachable = "KernelError The Ray cluster at {} cannot be reached: {}".format
    assert done.stdout.splitlines() == [
        "False",
        "OptionError There is no Ray cluster to use, and none is ever started for you. "
        "Pass address=, set RAY_ADDRESS, or call ray.init() first.",
        unreachable(addresses[0], "Connection refused"),
        unreachable(addresses[1], "it did not answer within cluster_timeout=2 s"),
        unreachable(addresses[2], "what listens there is not a Ray head"),
        "False",
        "'joined'",
        "KernelError This process has left its Ray cluster: ray.shutdown() was called",
        "False",
    ], done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("address", ["local", "", "127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:10001", 6379])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(OptionError, match="address"):
        RayCodeExecutor(address)


def test_a_driver_cannot_use_a_second_cluster(ray):
    with RayCodeExecutor("127.0.0.1:1") as executor, pytest.raises(OptionError, match=os.environ["RAY_ADDRESS"]):
        executor.execute("1")


def test_no_room_and_a_nodes_own_objections_are_named(open_executor):
    for options, error, cause in (
        ({"max_memory": 10**9}, LimitError, "no room .* less than 1e\\+09 MB free"),
        ({"node_resource": "absent"}, LimitError, "none of its nodes has the resource 'absent'"),
        ({"mounts": ["/absent"], "node_resource": "node:__internal_head__"}, OptionError, "Ray node .*/absent"),
    ):
        with open_executor(cluster_timeout=3, **options) as executor, pytest.raises(error, match=cause):
            executor.execute("1")


def test_a_node_without_this_version_is_named_and_passed_over(ray, namespace, open_executor, tmp_path, caplog):
    (without := tmp_path / "without").mkdir()
    (without / "sitecustomize.py").write_text("import sys; sys.modules['kernelexec'] = None")
    (older := tmp_path / "older/kernelexec-0.0.1.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: kernelexec\nVersion: 0.0.1\n")
    with (
        Node(ray, cpus=1, env={"PYTHONPATH": str(without)}) as bare,
        Node(ray, env={"PYTHONPATH": str(older.parent)}) as outdated,
    ):
        for node, cause in ((bare, "cannot import kernelexec"), (outdated, "has kernelexec 0.0.1")):
            refused = pytest.raises(KernelStartError, match=f"{node.id[:8]}.* {cause}")
            with open_executor(node_resource=node.resource) as executor, refused:
                executor.execute("1")
        with open_executor() as executor, executor.session("s") as session:
            run_ok(session, "1")
        assert "cannot import kernelexec" in caplog.text
