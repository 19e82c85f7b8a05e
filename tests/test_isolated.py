"""Runs the tests of the allow-list, of buckets and of the vendors' clients, in a network with no way out."""

import subprocess
import sys
from pathlib import Path

import pytest

from kernelexec.platforms.isolation import isolation_faults

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("folder", ["bucket", "network", "providers", "servers", "services"])
def test_with_no_way_out(folder):
    if fault := isolation_faults()["namespaces"]:
        pytest.skip(f"needs namespaces: {fault}")
    script = HERE.parent / "scripts" / "without-network"
    command = [script, sys.executable, "-m", "pytest", "-m", "isolated", "-p", "no:cacheprovider", "--tb=short"]
    files = [each for each in sorted((HERE / folder).glob("test_*.py")) if "mark.isolated" in each.read_text()]
    done = subprocess.run([*command, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
