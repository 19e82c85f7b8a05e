"""The copies that lineage keeps in the store."""

import errno
import os

from kernelexec import BuiltInCodeExecutor
from kernelexec.state.chunks import Chunks
from kernelexec.state.store import Store
from soak import leftovers
from support import run_ok


def test_an_upload_whose_copy_met_a_full_disk_is_not_listed_as_kept(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with BuiltInCodeExecutor(state_dir=tmp_path, preload=[]) as executor:
        session = executor.session("s")
        session.write_file("in.txt", "first")
        with monkeypatch.context() as patch:
            patch.setattr(Chunks, "_write_pack", full)
            run_ok(session, "text = open('in.txt').read(); open('in.txt', 'w').write('second')")
        session.hibernate()
    assert leftovers.saved_files(Store(tmp_path), ["s"]) == []
