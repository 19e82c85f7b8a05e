from types import SimpleNamespace

import pytest

from kernelexec.system.machine import free_memory

MB = 2**20


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 4096),
        ({"memory.max": "max", "memory.current": MB}, 4096),
        (
            {
                "memory.max": 900 * MB,
                "memory.current": 800 * MB,
                "memory.stat": f"active_file {MB}\ninactive_file {49 * MB}",
            },
            150,
        ),
        (
            {
                "memory/memory.limit_in_bytes": 900 * MB,
                "memory/memory.usage_in_bytes": 700 * MB,
                "memory/memory.stat": f"inactive_file 1\ntotal_active_file 0\ntotal_inactive_file {MB}",
            },
            201,
        ),
    ],
    ids=["no group", "no limit", "v2", "v1"],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch, files, free):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=4096 * MB))
    for name, content in files.items():
        (path := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(content))
    assert free_memory(tmp_path) == free * 2**20
