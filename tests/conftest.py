"""Fixtures for all tests. Starting a template takes a second, so tests share executors where they can."""

import functools
import os
import signal
import uuid

import pytest

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext, ContainerCodeExecutor, UnsafeLocalCodeExecutor

EXECUTORS = {
    "local": UnsafeLocalCodeExecutor,
    "namespaces": functools.partial(BuiltInCodeExecutor, isolation="namespaces"),
    "landlock": functools.partial(BuiltInCodeExecutor, isolation="landlock"),
    "container": functools.partial(ContainerCodeExecutor, "kernelexec-test"),
}


def pytest_configure(config):
    # A shell's background job ignores these, and so would the programs to which tests send them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    config.addinivalue_line("markers", "host_libraries: its cells import a library that the test image does not have")


def pytest_generate_tests(metafunc):
    if "make_executor" in metafunc.fixturenames:
        test, slow = metafunc.definition, ["local", "landlock"]
        if test.path.parent.name == "contract" and not test.get_closest_marker("host_libraries"):
            slow.append("container")
        kinds = ["namespaces", *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]
        metafunc.parametrize("make_executor", kinds, indirect=True, scope="session")


@pytest.fixture(scope="session")
def container_engine():
    if not os.environ.get("DOCKER_HOST"):
        pytest.skip("no container engine is named by DOCKER_HOST: run the tests under scripts/with-containers")


@pytest.fixture(scope="session")
def make_executor(request):
    """Each kind of executor in turn: a test that uses this is part of the contract that all of them keep."""
    if request.param == "container":
        request.getfixturevalue("container_engine")
    return EXECUTORS[request.param]


@pytest.fixture(scope="session")
def executor(make_executor):
    with make_executor(timeout=30) as opened:
        opened.manager.warm_up()
        yield opened


@pytest.fixture
def session(executor):
    with executor.session(uuid.uuid4().hex) as opened:
        yield opened


@pytest.fixture
def context(session):
    return CodeExecutorContext(session_id=session.session_id)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("other_platform"):
        report.outcome = "failed"
        report.longrepr = (
            f"CI installs all that the tests need, so this should not have been skipped: {report.longrepr}"
        )
    return report
