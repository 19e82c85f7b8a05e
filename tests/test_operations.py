"""Each operation in the table is complete: the local backend does it, and both APIs are alike."""

import inspect

import pytest

import kernelexec
from kernelexec.backends.jobs import Jobs
from kernelexec.operations import OPERATIONS
from kernelexec.session.checkpoints import Checkpoints
from kernelexec.session.file_calls import FileCalls
from kernelexec.session.processes import Processes
from kernelexec.session.session import LocalSession


@pytest.mark.parametrize("method", OPERATIONS)
def test_the_local_backend_takes_the_operations_fields(method):
    operation = OPERATIONS[method]
    parts = [Jobs] if operation.is_of_jobs else [LocalSession, FileCalls, Processes, Checkpoints]
    (implementation,) = (getattr(part, method) for part in parts if hasattr(part, method))
    inspect.signature(implementation).bind(*[None] * (1 + operation.is_of_jobs), **operation.model_fields)


@pytest.mark.parametrize("name", ["Session", "Job", "Process"])
def test_the_blocking_and_async_classes_agree(name):
    def methods(owner):
        return {
            method: [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
            for method, function in inspect.getmembers(owner, inspect.isfunction)
            if not method.startswith("_")
        }

    assert methods(getattr(kernelexec, name)) == methods(getattr(kernelexec, f"Async{name}"))
