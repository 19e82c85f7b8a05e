"""What a host with many sessions needs of its machine."""

import subprocess
import sys

import pytest

HOST = """
import resource
from kernelexec import BuiltInCodeExecutor
resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with BuiltInCodeExecutor(state_dir="state") as executor:
    for number in range(12):
        executor.session(str(number)).set_variable("number", number)
    print(sum(executor.session(str(number)).get_variable("number") for number in range(12)))
"""


@pytest.mark.slow
def test_a_low_soft_limit_on_descriptors_is_raised(tmp_path):
    done = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("66\n", "")
