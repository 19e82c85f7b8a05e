import uuid

import pytest


@pytest.fixture(scope="session")
def fragile_executor(make_executor):
    """Without snapshots, so that a crash loses the session's variables."""
    with make_executor(timeout=30, undo_depth=0, max_output=2000) as opened:
        yield opened


@pytest.fixture
def fragile_session(fragile_executor):
    with fragile_executor.session(uuid.uuid4().hex) as opened:
        yield opened
