"""Machines that refuse a way in, and users who are not root."""

import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

WITHOUT = """
import errno, sys
from kernelexec.cli import main
from kernelexec_kernel import processes
from kernelexec_kernel.sandbox import seccomp
processes.prctl(38, 1)  # no_new_privs
seccomp.install([seccomp.Rule(call, seccomp.fail(errno.EPERM)) for call in sys.argv[1].split()])
sys.exit(main(sys.argv[2:]))
"""
NEITHER = "unshare landlock_create_ruleset"


def command_without(calls, *arguments, cwd):
    return subprocess.run([sys.executable, "-c", WITHOUT, calls, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(("calls", "way"), [("unshare", "landlock"), ("landlock_create_ruleset", "namespaces")])
def test_one_way_is_enough(calls, way, tmp_path):
    done = command_without(calls, "doctor", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"session uses {way}" in done.stdout and "To fix it" in done.stdout
    assert done.stdout.count(": refused") == 4


@pytest.mark.parametrize(("calls", "flags"), [(NEITHER, []), ("seccomp", []), ("unshare", ["--isolation=namespaces"])])
def test_nothing_runs_without_a_sandbox(calls, flags, tmp_path):
    done = command_without(calls, "run", "-c", "open('ran', 'w')", *flags, cwd=tmp_path)
    assert done.returncode == 2 and "To fix it" in done.stderr and "--executor local" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_doctor_fails_and_names_the_fixes(tmp_path):
    done = command_without(NEITHER, "doctor", cwd=tmp_path)
    assert done.returncode == 1 and "sysctl" in done.stdout and "lsm=" in done.stdout


@pytest.mark.other_platform
@pytest.mark.skipif(os.geteuid() != 0, reason="the suite is already running as an ordinary user")
def test_guards_hold_for_an_ordinary_user(tmp_path):
    steps = []
    # An interpreter under root's home is put within reach, in a mount namespace that only this test has.
    python = Path(sys.base_prefix).resolve()
    if closed := [folder for folder in python.parents if not folder.stat().st_mode & stat.S_IXOTH]:
        steps += [
            ["mount", "--bind", python, tmp_path],
            ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", closed[-1]],
            ["mkdir", "-p", python],
            ["mount", "--bind", tmp_path, python],
        ]
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "-i", "PATH=/usr/bin:/bin"]
    files = [Path(__file__).with_name(name) for name in ("test_guards.py", "test_branch_guards.py")]
    tests = [*files, "-k", "not -4 and (host or sockets or privileges or front or sibling or task_limit)"]
    steps.append([*as_nobody, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    done = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
