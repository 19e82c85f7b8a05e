"""A process may end, or become a snapshot, between any two reads of /proc."""

import os
import subprocess
import sys

import pytest

from kernelexec.kernel.limits.budget import MEGABYTE
from kernelexec.kernel.limits.sampler import Listing
from kernelexec.platforms.linux.memory import MemoryMeter
from kernelexec_kernel.platforms.linux.proc import children, describe
from support import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /proc.")

FIRST_THREAD_ENDS = """
import ctypes, sys, threading
threading.Thread(target=sys.stdin.read).start()
ctypes.CDLL(None).pthread_exit(None)
"""
FORK_GROWS = """
import ctypes, os, sys
if os.fork():
    os.wait()
else:
    name = input("forked\\n")
    ctypes.CDLL(None).prctl(15, name.encode(), 0, 0, 0)
    held = b"x" * (60 << 20)
    print("grown")
    sys.stdin.read()
"""


def test_a_process_whose_last_thread_ends_while_it_is_described(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", FIRST_THREAD_ENDS], stdin=subprocess.PIPE) as child:
        wait_until(lambda: "/task/" in describe(child.pid).path)
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", lambda path: [])
            assert describe(child.pid).path == str(child.pid)


@pytest.mark.parametrize(("name", "is_blamed"), [("kx-snapshot", False), ("python", True)])
def test_a_fork_that_becomes_a_snapshot_after_it_was_listed_is_not_charged(name, is_blamed):
    command = [sys.executable, "-uc", FORK_GROWS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout.readline() == "forked\n"
        running = [describe(pid) for pid in (worker.pid, *children(worker.pid))]
        listing = Listing(None, running)
        meter = MemoryMeter(None, listing)
        print(name, file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "grown\n"
        assert (sum(meter.charges(listing, 30 * MEGABYTE).values()) > 30 * MEGABYTE) == is_blamed
