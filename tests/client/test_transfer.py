"""Files that carry values do not outlast their request."""

import subprocess
import sys

import pytest

from kernelexec import background
from kernelexec.errors import WorkspaceError
from kernelexec.kernel import transfer
from kernelexec.kernel.connection import Kernel

KILLED_WHILE_SAVING = """
import duckdb, os, sys
duckdb.execute(f"ATTACH '{sys.argv[1]}' AS saved; CREATE TABLE saved.t AS SELECT 1")
os._exit(0)
"""


def test_the_log_of_a_database_that_was_being_saved_goes_too(tmp_path):
    (tmp_path / "exchange").mkdir()

    async def save():
        kernel = Kernel(tmp_path, 1)
        async with transfer.payload(kernel) as payload:
            subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, payload.path_inside], check=True)
            assert len(list(tmp_path.glob("exchange/*/*"))) == 2

    background.submit(save()).result()
    assert not list(tmp_path.glob("exchange/*"))


def test_neither_side_can_write_once_the_request_has_ended(tmp_path):
    (tmp_path / "exchange").mkdir()

    async def give_up():
        async with transfer.payload(Kernel(tmp_path, 1)) as payload:
            return payload

    payload = background.submit(give_up()).result()
    with pytest.raises(FileNotFoundError), open(payload.path_inside, "wb"):
        pass
    with pytest.raises(WorkspaceError):
        payload.create()
    assert not list(tmp_path.glob("exchange/*"))
