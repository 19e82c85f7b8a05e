"""The promises of docs/security.md hold for a branch, towards the host and all its relatives, and for its parent."""

import pytest

from sandbox.test_guards import (  # noqa: F401
    assert_guarded,
    on_host,
    process_probes,
    secret,
    succeeds,
    test_host_files,
    test_host_processes,
    test_no_set_user_id_files,
    test_privileges,
    test_project_and_interpreter,
    test_sockets_with_the_network_off,
    test_system_calls,
    test_the_front_survives_signals,
    test_the_host_follows_no_link_and_waits_on_no_pipe,
    test_the_host_never_unpickles,
    test_the_host_trusts_nothing_in_the_exchange_folder,
    unix_probes,
)
from support import printed, run_ok, told

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("way", ["namespaces"], indirect=True)]


@pytest.fixture(params=["branch", "parent"])
def relative(request):
    return request.param


def test_neither_a_sibling_nor_the_parent_can_be_reached(inside, outside):
    serve = "import socket; server = socket.create_server(('127.0.0.1', 7001)); open('/tmp/private', 'w').close()"
    run_ok(inside, "held = open('file', 'w'); import os; folder = os.open('.', os.O_RDONLY)")
    left, right = inside.fork_many([inside.session_id + side for side in "lr"])
    with left, right:
        for other in (right, inside):
            run_ok(other, serve)
            assert_guarded(left, outside, *process_probes(on_host(other).pid)[:4:2])
        assert not succeeds(left, "socket.create_connection(('127.0.0.1', 7001), 5)")
        roots = "['', *(f'/proc/self/fd/{n}' + up for n in range(99) for up in ('', '/..'))]"
        assert printed(left, f"[root for root in {roots} if os.path.exists(root + '/tmp/private')]") == "[]"
        left.run("import os; os.kill(-1, 9)")
        assert [printed(other, "server.getsockname()[1]") for other in (right, inside)] == ["7001", "7001"]


def test_a_snapshot_that_keeps_its_capabilities_is_not_accepted(inside):
    run_ok(inside, "from kernelexec_kernel.platforms.linux import syscalls")
    run_ok(inside, "syscalls.drop_capabilities = int; lazy = (n for n in [1])")
    with inside.fork(inside.session_id + "b") as fork:
        result = run_ok(fork, "import re; print(*re.findall(r'CapEff:\\s+(\\w+)', open('/proc/self/status').read()))")
        assert (int(result.output, 16), "`lazy`" in told(result, "left_out")) == (0, True)
