import pytest

from kernelexec import BuiltInCodeExecutor


@pytest.fixture(scope="package", params=["namespaces", pytest.param("landlock", marks=pytest.mark.slow)])
def sandbox(request):
    limits = {"max_processes": 8, "max_disk": 20, "max_file_size": 30, "max_open_files": 100}
    with BuiltInCodeExecutor(isolation=request.param, timeout=60, **limits) as executor:
        yield executor


@pytest.fixture
def confined(sandbox, request):
    with sandbox.session(request.node.name) as session:
        yield session
