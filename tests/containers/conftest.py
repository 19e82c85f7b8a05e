import contextlib
import functools

import docker
import pytest

from kernelexec import ContainerCodeExecutor


@pytest.fixture(scope="session")
def engine(container_engine):
    with contextlib.closing(docker.from_env()) as client:
        yield client


@pytest.fixture(scope="session")
def contained(container_engine):
    return functools.partial(ContainerCodeExecutor, "kernelexec-test")
