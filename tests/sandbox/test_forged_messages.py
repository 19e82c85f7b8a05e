"""A cell that writes to its own link loses its kernel at worst."""

import tracemalloc

import pytest

from support import cases, printed

pytestmark = pytest.mark.slow

SEND = """
import os, stat, time
def send(data):
    for descriptor in range(3, 64):
        if os.path.exists(descriptor) and stat.S_ISSOCK(os.stat(descriptor).st_mode):
            with open(descriptor, 'wb', closefd=False) as link:
                link.write(data + b'\\n')
"""


@pytest.mark.parametrize(
    ("data", "reason"),
    cases(
        junk=("bytes(range(256))", "not valid JSON"),
        oversized=("b'x' * 65 * 2**20", "larger than"),
        unknown=("""b'{"type": "other"}'""", "malformed"),
        forged_pid=("""b'{"type": "spawned", "pid": 2147483647}'""", "not asked for"),
        bad_reply=("""b'{"type": "reply", "error": 5}'""", "malformed"),
        many_values=("""b'{"type": "display", "data": {"a": [' + b'[],' * 1_500_000 + b'0]}}'""", "values"),
    ),
)
def test_the_kernel_ends_with_a_reason(inside, data, reason):
    printed(inside, SEND)
    tracemalloc.start()
    try:
        result = inside.run(f"send({data}); time.sleep(20)")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.status == "crashed" and reason in result.errors
    assert peak < 32 * 2**20
    assert printed(inside, "6 * 7") == "42"
