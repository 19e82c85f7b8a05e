"""`usage.peak_memory` counts the state once, whatever copies of the worker the engine has."""

import uuid

import pytest

from kernelexec import BuiltInCodeExecutor
from support import run_ok

pytestmark = pytest.mark.slow


def test_the_engines_copies_do_not_count():
    with BuiltInCodeExecutor(max_memory=300) as executor:
        session = executor.session("parent")
        run_ok(session, "import time; data = b'x' * 150 * 2**20")
        session.checkpoint("loaded")

        def assert_counted_once(each):
            peaks = [run_ok(each, code).usage.peak_memory for code in ["pass"] * 20 + ["time.sleep(0.05)"]]
            assert min(peaks) > 140 and max(peaks) < 180, peaks

        assert_counted_once(session)
        assert session.run("more = b'y' * 200 * 2**20").state == "rolled_back"
        assert_counted_once(session)
        session.undo()
        assert_counted_once(session)
        session.restore("loaded")
        assert_counted_once(session)
        fork = session.fork(uuid.uuid4().hex)
        assert_counted_once(session)
        assert_counted_once(fork)
