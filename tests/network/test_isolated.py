"""Runs the tests that make connections, in a network of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from kernelexec.platforms.isolation import isolation_faults

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_allow_list_and_secrets():
    if fault := isolation_faults()["namespaces"]:
        pytest.skip(f"needs namespaces: {fault}")
    script = HERE.parents[1] / "scripts" / "without-network"
    command = [script, sys.executable, "-m", "pytest", "-m", "isolated", "-p", "no:cacheprovider", "--tb=short", HERE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
