"""A process may end between any two reads of /proc."""

import os
import subprocess
import sys

import pytest

from kernelexec.kernel.limits import tree
from support import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /proc.")

FIRST_THREAD_ENDS = """
import ctypes, sys, threading
threading.Thread(target=sys.stdin.read).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_a_process_whose_last_thread_ends_while_it_is_described(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", FIRST_THREAD_ENDS], stdin=subprocess.PIPE) as child:
        wait_until(lambda: "/task/" in tree.describe(child.pid).path)
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", lambda path: [])
            assert tree.describe(child.pid).path == str(child.pid)
