"""A worker takes its snapshot after it has answered, and the host goes on as if that could not fail."""

import pytest

from kernelexec import KernelError
from support import cases, numbers, printed, run_ok, told

CRASH = "x = 'spoilt'; import os; os._exit(1)"


def instead_of_forking(action):
    return (
        "import os, time\n"
        "from kernelexec_kernel.workers.python.snapshots import frozen\n"
        "clone = frozen._FrozenCopy.clone\n"
        f"frozen._FrozenCopy.clone = lambda self: {action}"
    )


def test_each_of_many_quick_cells_can_be_rolled_back_to(session):
    for number in range(10):
        run_ok(session, f"x = {number}")
        assert session.run(CRASH).state == "rolled_back"
        assert printed(session, "x") == str(number)


def test_a_snapshot_that_failed_is_not_relied_on(session):
    run_ok(session, "x = 1")
    run_ok(session, f"x = 2\n{instead_of_forking('1 / 0')}")
    with pytest.raises(KernelError, match="no snapshot could be taken"):
        session.run("x = 3", atomic=True)
    assert printed(session, "x") == "2"
    assert numbers(told(session.run(CRASH), "lost")) == [1]
    assert printed(session, "x") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("action", cases(dies="os._exit(1)", hangs="time.sleep(600)"))
def test_a_worker_that_is_lost_while_freezing_comes_back_from_the_snapshot_before(session, action):
    run_ok(session, "x = 1")
    run_ok(session, f"x = 2\n{instead_of_forking(action)}")
    result = session.run("x", timeout=2)
    assert result.state == "lost"
    assert numbers(told(result, "lost")) == [1]
    assert printed(session, "x") == "1"


def test_a_default_socket_timeout_does_not_end_a_snapshot(session):
    run_ok(session, "import socket, time; socket.setdefaulttimeout(0.001); x = 1; file = open('a', 'w')")
    assert session.run(f"time.sleep(0.1); {CRASH}").state == "rolled_back"
    assert session.run(f"time.sleep(0.1); {CRASH}").state == "rolled_back"
    assert printed(session, "time.sleep(0.1); x") == "1"


@pytest.mark.parametrize("threads", ["", "import threading; threading.Timer(600, int).start()"], ids=["none", "one"])
def test_a_snapshot_that_is_slow_to_start_is_not_killed_with_the_next_cell(session, threads):
    """The delay stands for a busy machine, on which the copy gets no processor time at first."""
    delay = "import os, time; setsid = os.setsid; os.setsid = lambda: (time.sleep(0.3), setsid())"
    run_ok(session, f"{delay}\n{threads}\nn = 1")
    assert session.run("os._exit(1)").state == "rolled_back"
    assert printed(session, "n") == "1"


def test_a_cell_that_ends_well_after_an_interrupt_can_be_rolled_back_to(session):
    """The delay stands for a busy machine, on which the next cell is sent while the worker is still freezing."""
    run_ok(session, instead_of_forking("(time.sleep(0.3), clone(self))[1]"))
    run_ok(session, "x = 1", atomic=True)
    session.run("x = 2\ntry: time.sleep(600)\nexcept KeyboardInterrupt: pass", timeout=1)
    assert session.run(CRASH).state == "rolled_back"
    assert printed(session, "x") == "2"
