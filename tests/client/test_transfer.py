"""Files that carry values do not outlast their request."""

import subprocess
import sys
from types import SimpleNamespace

from kernelexec import background
from kernelexec.kernel import transfer
from kernelexec.workspace import Folder

KILLED_WHILE_SAVING = """
import duckdb, os, sys
duckdb.execute(f"ATTACH '{sys.argv[1]}' AS saved; CREATE TABLE saved.t AS SELECT 1")
os._exit(0)
"""


def test_the_log_of_a_database_that_was_being_saved_goes_too(tmp_path):
    kernel = SimpleNamespace(
        exchange=Folder(tmp_path), exchange_inside=tmp_path, is_copying=False, payloads_opened=0, payloads_closed=0
    )

    async def save():
        async with transfer.payload(kernel) as payload:
            subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, payload.path_inside], check=True)
            assert len(list(tmp_path.iterdir())) == 2

    background.submit(save()).result()
    assert not list(tmp_path.iterdir())
