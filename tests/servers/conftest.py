import pytest

from servers.serving import running_server


@pytest.fixture(scope="session")
def api(native_server):
    with native_server.client() as client:
        yield client


@pytest.fixture(scope="session")
def stock_kernel_server():
    with running_server("--kernel", "python3") as running:
        yield running
