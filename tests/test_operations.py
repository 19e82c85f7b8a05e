"""Each operation in the table is one that the local backend carries out."""

import inspect

import pytest

from kernelexec.backends.jobs import Jobs
from kernelexec.operations import OPERATIONS
from kernelexec.session.checkpoints import SessionCheckpoints
from kernelexec.session.file_calls import FileCalls
from kernelexec.session.pool import Pool
from kernelexec.session.processes import Processes
from kernelexec.session.scripts import Scripts
from kernelexec.session.session import LocalSession


@pytest.mark.parametrize("method", OPERATIONS)
def test_the_local_backend_takes_the_operations_fields(method):
    operation = OPERATIONS[method]
    of_session = [LocalSession, FileCalls, Processes, SessionCheckpoints, Scripts]
    parts = {"jobs": [Jobs], "pool": [Pool], "session": of_session}
    (implementation,) = (getattr(part, method) for part in parts[operation.performer] if hasattr(part, method))
    arguments = ["self"] if operation.performer == "session" else ["self", "target"]
    inspect.signature(implementation).bind(*arguments, **operation.model_fields)
