"""Fixtures for all tests. Starting a template takes a second, so tests share executors where they can."""

import functools
import gc
import hashlib
import os
import re
import signal
import socket
import sys
import uuid
from unittest import mock

import pytest

from kernelexec import (
    BuiltInCodeExecutor,
    CodeExecutorContext,
    ContainerCodeExecutor,
    RayCodeExecutor,
    RemoteCodeExecutor,
    UnsafeLocalCodeExecutor,
)
from kernelexec.kernel.languages import Languages, Machine
from kernelexec.platforms import forking
from kernelexec_kernel.platforms import IS_LINUX
from servers.serving import TOKEN, running_server


def on_the_cluster(**options):
    """A cluster's sessions outlive their executor, so each test that makes one has a namespace of its own."""
    namespace = hashlib.sha256(os.environ["PYTEST_CURRENT_TEST"].encode()).hexdigest()
    return RayCodeExecutor(**{"namespace": namespace, "preload": [], **options})


EXECUTORS = {
    "local": UnsafeLocalCodeExecutor,
    "namespaces": functools.partial(BuiltInCodeExecutor, isolation="namespaces"),
    "landlock": functools.partial(BuiltInCodeExecutor, isolation="landlock"),
    "portable": functools.partial(BuiltInCodeExecutor, isolation="portable"),
    "container": functools.partial(ContainerCodeExecutor, "kernelexec-test"),
    "ray": on_the_cluster,
}

# The Python worker does all of this, and is the same with no sandbox, in a container and on Ray.
ONLY_IN_THE_WORKER = ("test_changes", "test_code", "test_errors")

# Ray contacts outside addresses by itself, and a vendor's client or a broken allow-list could.
OWN_NETWORKS = ("cluster", "isolated")
ALL_SLOW = re.compile(r"^pytestmark = .*pytest\.mark\.slow\b", re.MULTILINE)
LONG_FILES = ("test_docs", "test_faults", "test_model", "test_short_run", "test_twins")
MOST_WORKERS = 6  # Each takes up to 3 GB, with its kernels.


def is_in_network_for(marker):
    has_only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    return has_only_loopback and bool(os.environ.get(f"KERNELEXEC_TEST_{marker.upper()}"))


def pytest_configure(config):
    # A shell's background job ignores these, and so would the programs to which tests send them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    config.addinivalue_line("markers", "whole_on(*names): other executors than these get only its first case")
    config.addinivalue_line("markers", "executors(*names): a costly test that runs on these executors alone")
    config.addinivalue_line("markers", "also_remote: a part of the contract that is run through a server too")
    config.addinivalue_line("markers", "cluster: it uses Ray, and is deselected except under scripts/with-cluster")
    config.addinivalue_line("markers", "isolated: it is deselected except under scripts/without-network")
    config.addinivalue_line("markers", "linux(reason): a part of the contract that is deselected on other systems")
    config.addinivalue_line("markers", "not_on_cluster(reason): a part of the contract that cannot apply to Ray")


def pytest_xdist_auto_num_workers(config):
    """A whole run has a worker for each core, and one more since tests often wait."""
    # Tests that were asked for by name need no workers, and those in a network of their own share its nodes and ports.
    if config.args_source == config.ArgsSource.ARGS or any(map(is_in_network_for, OWN_NETWORKS)):
        return 0
    return min(os.cpu_count() + 1, MOST_WORKERS)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The frameworks bring millions of lasting objects, which each collection of garbage would visit again.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    parts = collection_path.relative_to(config.rootpath).parts
    if not IS_LINUX and parts[1:] and parts[1] not in ("contract", "platforms"):
        return True  # The rest is about Linux.
    # Importing the frameworks and clients that these files test would take a quick run half a minute.
    is_quick_run = config.option.markexpr == "not slow" and collection_path.match("test_*.py")
    return True if is_quick_run and ALL_SLOW.search(collection_path.read_text()) else None


def kinds_for(test):
    """Returns the executors that a test runs on. Landlock has the host's real paths, as the local executor does."""
    if not IS_LINUX:
        return ["portable"]
    if chosen := test.get_closest_marker("executors"):
        return chosen.args
    kinds = ["namespaces", "landlock"]
    if test.path.parent.name == "limits":
        kinds.append("local")
    if test.path.parent.name == "contract" and test.path.stem not in ONLY_IN_THE_WORKER:
        kinds += ["local", "container"]
        if not test.get_closest_marker("not_on_cluster"):
            kinds.append("ray")
    if test.get_closest_marker("also_remote"):
        kinds.append("remote")
    return kinds


def kind_of(item):
    return item.callspec.params.get("make_executor") if hasattr(item, "callspec") else None


def pytest_generate_tests(metafunc):
    if "make_executor" in metafunc.fixturenames:
        marks = {"namespaces" if IS_LINUX else "portable": (), "ray": pytest.mark.cluster}
        kinds = [pytest.param(kind, marks=marks.get(kind, pytest.mark.slow)) for kind in kinds_for(metafunc.definition)]
        metafunc.parametrize("make_executor", kinds, indirect=True, scope="session")


def group_of(item):
    """Names the tests that go to one worker, so that their fixtures are made once: an executor's, or else a file's."""
    kind = kind_of(item)
    if item.path.stem == "test_isolated":  # Each of these is a run of its own.
        return item.name
    if "analysis_executor" in item.fixturenames:
        return f"analysis {kind}"
    return item.path if kind in (None, "namespaces", "portable") else kind


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group(group_of(item)))


def repeated_cases(items):
    """Yields the cases, after the first, of each table that is marked to run whole on other executors only."""
    begun = set()
    for item in items:
        if (whole_on := item.get_closest_marker("whole_on")) and kind_of(item) not in whole_on.args:
            if (item.function, kind_of(item)) in begun:
                yield item
            begun.add((item.function, kind_of(item)))


def pytest_collection_modifyitems(config, items):
    unwanted = set(repeated_cases(items))
    can_run = {marker: is_in_network_for(marker) for marker in OWN_NETWORKS} | {"linux": IS_LINUX}
    unwanted |= {item for item in items for mark in item.iter_markers() if not can_run.get(mark.name, True)}
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]
    # The long groups start first, so that the workers end together.
    items.sort(key=lambda item: group_of(item) == item.path and item.path.stem not in LONG_FILES)


@pytest.fixture(scope="session", autouse=True)
def preload_analysis():
    """Warms up a new executor with the analysis libraries. No other has them: they take seconds, and slow each fork."""
    modules = forking.ANALYSIS_MODULES

    def preload(executor):
        with mock.patch.object(forking, "ANALYSIS_MODULES", modules):
            executor.manager.warm_up()

    with mock.patch.object(forking, "ANALYSIS_MODULES", ()):
        yield preload


@pytest.fixture(autouse=True)
def bare_templates():
    """An executor that is made for one test preloads nothing, so each of its sessions is like any executor's first."""
    with mock.patch.object(forking, "DATA_MODULES", ()):
        yield


@pytest.fixture(scope="session")
def container_engine():
    if not os.environ.get("DOCKER_HOST"):
        pytest.skip("no container engine is named by DOCKER_HOST: run the tests under scripts/with-containers")


@pytest.fixture(scope="session")
def languages_here():
    return Languages(Machine(sys.executable, "python", os.environ)).names()


@pytest.fixture(scope="session")
def javascript(languages_here):
    if "javascript" not in languages_here:
        pytest.skip("needs Node 20 or later")


@pytest.fixture(scope="session")
def typescript(languages_here):
    if "typescript" not in languages_here:
        pytest.skip("needs Node 22.13 or later")


@pytest.fixture(scope="session")
def native_server():
    with running_server("--max-memory", 512, "--max-session-memory", 1024, tokens=(TOKEN, "other-token")) as running:
        yield running


@pytest.fixture(scope="session")
def executor_kind(make_executor):
    """The name of the kind of executor that `make_executor` makes."""
    return next((name for name, make in EXECUTORS.items() if make is make_executor), "remote")


@pytest.fixture(scope="session")
def make_executor(request):
    """Each kind of executor in turn: a test that uses this is part of the contract that all of them keep."""
    if request.param == "container":
        request.getfixturevalue("container_engine")
    if request.param == "remote":
        server = request.getfixturevalue("native_server")
        return functools.partial(RemoteCodeExecutor, server.url, server.token)
    return EXECUTORS[request.param]


@pytest.fixture(scope="session")
def executor(make_executor):
    with make_executor(timeout=30) as opened:
        opened.manager.warm_up()
        yield opened


@pytest.fixture(scope="session")
def analysis_executor(make_executor, preload_analysis):
    """An executor that preloads all that it does by default."""
    with make_executor(timeout=30) as opened:
        preload_analysis(opened)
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
    # A lone surrogate in a test's output would end the whole run, since xdist cannot send it.
    report.sections = [(name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections]
    was_skipped = report.skipped and not hasattr(report, "wasxfail")
    if was_skipped and os.environ.get("CI") and not item.get_closest_marker("other_platform"):
        report.outcome = "failed"
        report.longrepr = (
            f"CI installs all that the tests need, so this should not have been skipped: {report.longrepr}"
        )
    return report
