"""Sessions on a scripted kernel: all of the host's logic, and no process."""

import contextlib

import pytest

from kernelexec import SessionManager
from kernelexec.kernel import connection
from kernelexec.session import saving
from scripted import ScriptedLauncher


@pytest.fixture(autouse=True)
def timers(monkeypatch):
    """There is no autosave unless a test asks for it, and a silent kernel is given up at once."""
    monkeypatch.setattr(saving, "AUTOSAVE_SECONDS", 600)
    monkeypatch.setattr(connection, "LAST_DEADLINE_SECONDS", 0.2)


@pytest.fixture
def launcher():
    return ScriptedLauncher()


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def make_manager(launcher, state):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(SessionManager(launcher, **{"state_dir": state, **options}))


@pytest.fixture
def manager(make_manager):
    return make_manager(undo_depth=3)


@pytest.fixture
def session(manager):
    return manager.session("s")
