"""A session with many busy threads gets a control group or lower priorities. benchmarks/ measures the effect."""

import os
from pathlib import Path

import psutil
import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.kernel import connection
from kernelexec.platforms.linux import fairness
from support import begun, wait_until

pytestmark = pytest.mark.slow

SPIN = "for i in 1 2 3 4; do timeout 60 sh -c 'while :; do :; done' kernelexec-spinner & done; wait"


def spinners():
    found = psutil.Process().children(recursive=True)
    return [each for each in found if each.name() == "sh" and "kernelexec-spinner" in each.cmdline()]


def test_without_a_group_the_busy_threads_get_lower_priorities_and_the_worker_keeps_its_own(monkeypatch):
    monkeypatch.setattr(fairness, "_delegated_group", lambda: None)
    assert "priorities" in fairness.method()
    with BuiltInCodeExecutor(preload=[]) as executor:
        session = executor.session("s")
        session.run("import os")
        job = session.submit("while not os.path.exists('go'): pass\nos.nice(0)")
        session.spawn(SPIN)
        wait_until(lambda: [each.nice() >= min(19, os.nice(0) + 6) for each in spinners()] == [True] * 4)
        session.write_file("go", "")
        assert int(job.wait().output) == os.nice(0)


def test_a_front_that_waits_for_a_core_is_given_more_time(monkeypatch):
    def wants_processor():
        front.resume()
        return True

    monkeypatch.setattr(connection, "LAST_DEADLINE_SECONDS", 2)
    with BuiltInCodeExecutor(preload=[]) as executor:
        job = begun(session := executor.session("s"))
        guard = executor.manager._handle.pool.find(session.session_id).runtime.kernel.guard
        (front := psutil.Process(guard.listing.front.pid)).suspend()
        wait_until(lambda: not guard.wants_processor())
        monkeypatch.setattr(guard, "wants_processor", wants_processor)
        job.cancel()
        assert (job.wait().status, job.wait().state) == ("interrupted", "kept")


@pytest.mark.other_platform
def test_with_a_group_the_kernel_gets_one_of_its_own_until_it_ends():
    if (parent := fairness._delegated_group()) is None:
        pytest.skip("this process has no control group with the CPU controller that it may divide")

    def groups():
        return list(parent.glob(f"kernelexec-{os.getpid()}-*"))

    with BuiltInCodeExecutor(preload=[]) as executor:
        executor.session("quiet").run("1")
        executor.session("s").spawn(SPIN)
        wait_until(
            lambda: ["kernelexec-" in Path(f"/proc/{each.pid}/cgroup").read_text() for each in spinners()] == [True] * 4
        )
        assert len(groups()) == 1
    wait_until(lambda: not groups())
