"""Libraries and programs go by the session's limits, and not by the machine's."""

import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.platforms import library_limits
from kernelexec.system.machine import processor_quota
from support import printed, run_ok

SETTING = """
import duckdb, tempfile
def setting(connection, name="memory_limit"):
    return connection.execute(f"SELECT current_setting('{name}')").fetchone()[0]
"""


@pytest.fixture(scope="module")
def limited():
    with BuiltInCodeExecutor(max_memory=200, preload=["duckdb"]) as executor:
        yield executor


def test_every_duckdb_database_has_half_of_the_limit_in_force(limited):
    session = limited.session("duckdb")
    run_ok(session, SETTING)
    run_ok(session, "all_of = [duckdb.default_connection(), duckdb.connect(), duckdb.connect('a.db')]")
    run_ok(session, "all_of.append(duckdb.connect('a.db')); own = duckdb.connect(config={'memory_limit': '70MiB'})")
    spills = "all(setting(each, 'temp_directory').startswith(tempfile.gettempdir()) for each in all_of)"
    report = f"*{{setting(each) for each in all_of}}, setting(own), {spills}"
    assert printed(session, f"({report})") == "('100.0 MiB', '70.0 MiB', True)"
    assert printed(session.fork("forked"), f"({report})") == "('100.0 MiB', '70.0 MiB', True)"
    session.hibernate()
    assert printed(limited.session("duckdb", max_memory=300), f"({report})") == "('150.0 MiB', '70.0 MiB', True)"


def test_psutil_and_other_runtimes_are_told(limited):
    session = limited.session("told")
    run_ok(session, "import os, psutil; held = b'x' * (100 << 20); memory = psutil.virtual_memory()")
    assert printed(session, "memory.total >> 20, 50 < memory.available >> 20 <= 100") == "(200, True)"
    assert printed(session, "os.environ['OMP_WAIT_POLICY']") == "'PASSIVE'"
    heap = "require('v8').getHeapStatistics().heap_size_limit / 2 ** 20"
    assert 200 <= float(run_ok(session, f'!node -p "{heap}"').stdout) < 400


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, "2"),
        ({"cpu.max": "9900000 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "1"),
    ],
)
def test_a_quota_of_processor_time_bounds_the_threads(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    for name, content in files.items():
        (path := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    assert library_limits.for_cores(processor_quota(tmp_path)).get("OMP_NUM_THREADS") == threads
