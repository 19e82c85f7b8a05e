"""Machines that refuse a way in, and users who are not root."""

import os
import shlex
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

WITHOUT = """
import errno, sys
from kernelexec.cli import main
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox import seccomp
syscalls.forbid_new_privileges()
seccomp.install([seccomp.CallRule(call, seccomp.fail(errno.EPERM)) for call in sys.argv[1].split()])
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
    files = [
        Path(__file__).with_name(name) for name in ("test_guards.py", "test_branch_guards.py", "test_branch_privacy.py")
    ]
    tests = [
        *files,
        "-k",
        "not -4 and (host or sockets or privileges or front or sibling or task_limit or ancestor or restore)",
    ]
    steps.append([*as_nobody, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    done = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_unix_sockets_work_under_dockers_profile_and_an_older_landlock(old_landlock, tmp_path):
    """Docker refuses user namespaces and `pidfd_getfd`. An older Landlock has no say over Unix sockets."""
    with socket.socket(socket.AF_UNIX) as hosts:
        hosts.bind(str(tmp_path / "s"))
        hosts.listen()
        code = f"""
import multiprocessing, socket
with multiprocessing.Manager() as manager:
    print(manager.list([42])[0])
def listen_on_an_abstract_name(own):
    own.bind(b"\\0{tmp_path.name}")
    own.listen()
for attempt in (lambda own: own.connect({hosts.getsockname()!r}), listen_on_an_abstract_name):
    try:
        attempt(socket.socket(socket.AF_UNIX))
    except PermissionError:
        print("refused")
"""
        host = WITHOUT.replace("sys.exit(", f"sys.executable = {str(old_landlock)!r}\nsys.exit(")
        for kernel in ([], ["--kernel=python3"]):
            command = [sys.executable, "-c", host, "unshare pidfd_getfd", "run", "-c", code, *kernel]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.stdout.split() == ["42", "refused", "refused"], done.stderr


def test_a_listener_that_is_taken_is_explained(tmp_path):
    """WSL2's mirrored networking supervises `bind`, and a process can have only one supervisor."""
    supervised = WITHOUT.replace(
        "sys.exit(", "seccomp.install([seccomp.CallRule('acct', seccomp.SUPERVISE)])\nsys.exit("
    )
    done = subprocess.run([sys.executable, "-c", supervised, "unshare", "doctor"], capture_output=True, text=True)
    assert done.returncode == 1 and "networkingMode=NAT" in done.stdout


def test_a_python_that_needs_a_library_path(tmp_path):
    program = tmp_path / "python"
    program.write_text(
        '#!/bin/sh\n[ "$LD_LIBRARY_PATH" ] || { echo "libpython3.so: cannot open" >&2; exit 127; }\n'
        f'exec {sys.executable} "$@"\n'
    )
    program.chmod(0o755)
    loaded = next(Path(each.path).parent for each in psutil.Process().memory_maps() if "/libc.so" in each.path)
    code = "import os; print(os.environ['LD_LIBRARY_PATH'])"
    host = (
        f"import sys; sys.executable = {str(program)!r}; from kernelexec.cli import main; main(['run', '-c', {code!r}])"
    )

    def run_with(path):
        return subprocess.run(
            [sys.executable, "-c", host], env={"LD_LIBRARY_PATH": path}, capture_output=True, text=True
        )

    assert run_with(f"{tmp_path}:{loaded}").stdout == f"{loaded}\n"
    assert "libpython3.so: cannot open" in run_with("").stderr
