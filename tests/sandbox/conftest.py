"""Each way into the sandbox, on this Linux and as on an older one, and the local executor to compare with."""

import functools
import sys
import uuid

import pytest

from kernelexec import BuiltInCodeExecutor, UnsafeLocalCodeExecutor

# Landlock's interface as in Ubuntu 24.04: no scopes, and no say over Unix sockets.
OLD_LANDLOCK = f"""#!{sys.executable} -u
import runpy, sys
from kernelexec_kernel.sandbox import landlock
version = min(4, landlock.version())
landlock.version = lambda: version
sys.argv = sys.argv[next(at for at, each in enumerate(sys.argv) if each.endswith("__main__.py")) :]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(
    scope="session",
    params=[
        "namespaces",
        "landlock",
        *(pytest.param(old, marks=pytest.mark.slow) for old in ("landlock-4", "namespaces-4")),
    ],
)
def way(request):
    return request.param


@pytest.fixture(scope="session")
def old_landlock(tmp_path_factory):
    python = tmp_path_factory.mktemp("old") / "python"
    python.write_text(OLD_LANDLOCK)
    python.chmod(0o755)
    return python


@pytest.fixture(scope="session")
def make_sandbox(way, old_landlock):
    isolation, _, old = way.partition("-")
    return functools.partial(BuiltInCodeExecutor, isolation=isolation, python=old_landlock if old else None)


@pytest.fixture(scope="session")
def sandbox(make_sandbox):
    with make_sandbox() as executor:
        yield executor


@pytest.fixture(scope="session")
def unconfined():
    with UnsafeLocalCodeExecutor() as executor:
        yield executor


@pytest.fixture
def inside(sandbox, relative):
    with sandbox.session(uuid.uuid4().hex) as session:
        if relative is None:
            yield session
            return
        session.run("_shared = (n for n in [1])")
        with session.fork(uuid.uuid4().hex) as branch:
            assert branch.run("next(_shared)").output == "1\n"
            yield branch if relative == "branch" else session


@pytest.fixture
def relative():
    """Says whether `inside` is a "branch" or the "parent" of one. By default it is neither."""


@pytest.fixture
def outside(unconfined):
    with unconfined.session(uuid.uuid4().hex) as session:
        yield session
