"""The releases of E2B's client that frameworks pin, each in a process of its own, with a token that the server made."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from servers.serving import running_server

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def settings():
    with running_server(tokens=(), env=os.environ | {"KERNELEXEC_TOKEN": ""}) as server:
        token = re.search(r"Token: (\w+)", "".join(server.log))[1]
        yield {"E2B_API_KEY": token, "E2B_API_URL": server.url, "E2B_SANDBOX_URL": server.url}


@pytest.mark.parametrize(
    ("pinned_by", "program"),
    [
        ("crewai", "commands_and_files"),
        ("crewai", "code_goes_nowhere_else"),
        ("openai-agents", "commands_and_files"),
        ("openai-agents", "code_goes_nowhere_else"),
        ("openai-agents", "openai_agents"),
    ],
)
def test_an_older_client(settings, pinned_by, program):
    packages = TESTS.parent / ".ci" / "tools" / "old-e2b" / pinned_by
    if not (packages / "pins").exists():
        pytest.skip("needs E2B's older clients: run scripts/install-old-e2b")
    env = os.environ | settings | {"PYTHONPATH": f"{packages}{os.pathsep}{TESTS}"}
    command = [sys.executable, "-m", "servers.older_e2b", program]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
