"""The soak itself, at a small size."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def soak(*arguments):
    command = [sys.executable, "-m", "soak", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


@pytest.mark.timeout(1000)
def test_a_short_run_passes(typescript):
    done = soak("--seed", "1", "--calls", "400", "--sessions", "10", "--slack", "60")
    assert done.returncode == 0, done.stderr
    for event in ("python", "javascript", "typescript", "bash", "sql", "kill host", "fill disk", "state rolled_back"):
        assert f" {event}\n" in done.stdout


def test_running_out_of_time_is_a_failure(typescript):
    done = soak("--seed", "7", "--minutes", "0.01")
    assert done.returncode == 1
    assert "Seed 7 FAILED: time ran out after 0.01 minutes" in done.stderr
