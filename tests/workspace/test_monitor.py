"""A large workspace is not scanned while nothing changes, and no change is missed for that."""

from pathlib import Path

import pytest

from kernelexec.workspace import monitor
from support import cases, crash, printed, run_ok

pytestmark = pytest.mark.slow

FILL = """
import mmap, os
os.makedirs('a/b')
for n in range(100): open(f'a/{n}', 'w').write('old')
held = open('a/2', 'r+b'); mapped = mmap.mmap(held.fileno(), 0)
"""


@pytest.fixture(autouse=True)
def no_descriptor_leaks():
    """These tests share an executor, whose descriptors come and go."""


@pytest.fixture
def filled(session):
    run_ok(session, FILL)
    for _ in range(3):
        run_ok(session, "pass")
    return session


@pytest.mark.executors("namespaces")
def test_an_unchanged_workspace_is_not_scanned(filled, monkeypatch):
    scans, scan = [], monitor.scan
    monkeypatch.setattr(
        monitor, "scan", lambda root, *rest, **named: scans.append(Path(root).name) or scan(root, *rest, **named)
    )
    run_ok(filled, "open('a/0').read()")
    assert "workspace" not in scans
    run_ok(filled, "os.remove('a/0')")
    assert "workspace" in scans


@pytest.mark.executors("namespaces")
@pytest.mark.parametrize(
    ("code", "path"),
    cases(
        written=("open('a/0', 'w').write('new')", "a/0"),
        created_deep=("open('a/b/c', 'w').write('new')", "a/b/c"),
        in_a_new_folder=("os.makedirs('c/d'); open('c/d/e', 'w').write('new')", "c/d/e"),
        by_a_child=("!printf new > a/3", "a/3"),
        through_a_mapping=("mapped[:] = b'new'", "a/2"),
        in_a_replaced_folder=("os.rmdir('a/b'); os.mkdir('a/b'); open('a/b/c', 'w').write('new')", "a/b/c"),
    ),
)
def test_a_change_is_reported_and_undone(filled, code, path):
    look = f"os.path.exists({path!r}) and open({path!r}).read()"
    before = printed(filled, look)
    assert [file.path for file in run_ok(filled, code).files] == [path]
    filled.undo()
    assert printed(filled, look) == before
    crash(filled, code.replace("mapped[:] = b'new'", "held.seek(0); held.write(b'new'); held.flush()"))
    assert printed(filled, look) == before
