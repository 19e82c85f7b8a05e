"""A real S3 server. Every test here is in a network with no way out, and has made-up keys."""

import contextlib
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from soak.fleet import network, services


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.fixture(scope="session")
def root():
    with tempfile.TemporaryDirectory(prefix="fleet-") as folder:  # Short, for the paths of sockets.
        yield Path(folder)


@pytest.fixture(scope="session")
def s3(root):
    require_programs("weed", "ip")
    with network.bridge(), services.s3_server(root / "s3", network.BUCKET) as client:
        yield client


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def url(s3, prefix):
    return f"s3://{services.BUCKET_NAME}/{prefix}"


@pytest.fixture(scope="session")
def hosts(s3, root):
    require_programs("nsenter")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(network.Host(number, root))) for number in (1, 2, 3)]


@pytest.fixture(scope="session")
def proxy(s3, root):
    require_programs("nginx")
    with services.proxy(root / "proxy") as address:
        yield address
