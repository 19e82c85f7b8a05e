import functools
import uuid

import pytest

from kernelexec import RayCodeExecutor


@pytest.fixture(scope="session")
def ray():
    import ray

    if not ray.is_initialized():
        ray.init(log_to_driver=False)
    return ray


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture
def open_executor(ray, namespace):
    """Executors that share their sessions with each other, and with no other test."""
    return functools.partial(RayCodeExecutor, namespace=namespace, preload=[])
