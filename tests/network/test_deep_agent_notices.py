"""An allow-list's notices, which a deep agent's file tools would take for part of a command's output."""

import pytest

from kernelexec import BuiltInCodeExecutor

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

LOOKS_UP = """
import contextlib, socket
from binascii import a2b_base64 as b64decode
with contextlib.suppress(OSError):
    socket.gethostbyname("refused.invalid")
"""


def test_a_notice_waits_for_the_models_next_command():
    from kernelexec.adapters.deepagents import Sandbox

    with BuiltInCodeExecutor(isolation="namespaces", preload=[], network=["allowed.invalid"]) as executor:
        backend = Sandbox(executor)
        backend.session.write_file("a.txt", "text")
        # The file tools run Python, which now looks up a name that the sandbox's own name server refuses.
        backend.session.write_file("base64.py", LOOKS_UP)
        assert backend.read("/workspace/a.txt").file_data["content"] == "text"
        assert "refused.invalid" in backend.execute("true").output
        assert not backend.execute("true").output
