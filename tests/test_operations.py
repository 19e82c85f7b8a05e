"""Each operation in the table is complete: the local backend does it, and both APIs offer it."""

import inspect

import pytest

from kernelexec import AsyncSession, Session
from kernelexec.backends.local.session import LocalSession
from kernelexec.operations import OPERATIONS


@pytest.mark.parametrize("method", OPERATIONS)
def test_the_local_session_takes_the_operations_fields(method):
    _, *parameters = inspect.signature(getattr(LocalSession, method)).parameters
    assert set(parameters) == set(OPERATIONS[method].model_fields)


@pytest.mark.parametrize("method", OPERATIONS)
def test_the_blocking_and_async_methods_agree(method):
    assert inspect.iscoroutinefunction(getattr(AsyncSession, method))
    assert inspect.signature(getattr(Session, method)) == inspect.signature(getattr(AsyncSession, method))
