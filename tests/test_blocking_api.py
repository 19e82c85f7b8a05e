"""The blocking API is generated from the async one."""

import subprocess
import sys
from pathlib import Path


def test_the_blocking_api_is_up_to_date():
    script = Path(__file__).parent.parent / "scripts" / "build-blocking-api"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
