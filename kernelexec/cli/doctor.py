"""`kernelexec doctor`: what this machine supports, and what a default session really gets."""

import argparse
import os
import platform
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernelexec.api.blocking.sessions import Session
from kernelexec.api.executors import BuiltInCodeExecutor
from kernelexec.cli import exit_codes
from kernelexec.errors import KernelError, KernelExecError
from kernelexec.platforms import isolation
from kernelexec.platforms.linux import fairness
from kernelexec.platforms.sandbox_options import SandboxOptions
from kernelexec.system.machine import machine_memory

_LIMITS = {
    "timeout": "{:g} s for each cell",
    "max_memory": "{:g} MB of memory",
    "max_processes": "{} processes",
    "max_open_files": "{} open files",
    "max_file_size": "{:g} MB in one file",
    "max_disk": "{:g} MB of disk",
}


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "check which sandbox this machine supports"
    parser = add_parser("doctor", help=summary, description=f"{summary.capitalize()}. Exits with 1 if there is none.")
    parser.set_defaults(handler=_handle)


def _handle(_: argparse.Namespace) -> int:
    print(f"{platform.system()} {platform.release()} on {platform.machine()}, Python {platform.python_version()}\n")
    for way, fault in isolation.isolation_faults().items():
        print(f"{way}: " + (f"unavailable: {isolation.explain(way, fault)}" if fault else "works"))
    if all(isolation.isolation_faults().values()):
        print(f"\nNo sandbox is available. {isolation.advice_without_sandbox()}")
        return exit_codes.NO_SANDBOX
    way = isolation.choose_isolation("auto")
    try:
        with BuiltInCodeExecutor() as executor:
            guards = _try_guards(executor.session("doctor"))
    except KernelExecError as error:
        print(f"\nA session could not be run with {way}: {error}")
        return exit_codes.NO_SANDBOX
    print(f"\nA default session uses {way}. Tried in one just now:")
    for action, refused in guards.items():
        print(f"  {action}: {'refused' if refused else 'NOT REFUSED'}")
    defaults = SandboxOptions()
    print("Default limits:", ", ".join(text.format(getattr(defaults, name)) for name, text in _LIMITS.items()))
    if way == "portable":
        print("Kernels start cold, and a rollback or an undo loads saved variables. See docs/platforms.md.")
    else:
        print(f"The processors are shared through {fairness.method()}.")
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        print(
            f"Kubernetes kills the whole container at its memory limit, here {machine_memory() >> 20:,} MB. "
            "Keep max_sessions low enough for that. See docs/deploying.md."
        )
    if way == "landlock":
        print("Under Landlock a cell can tell which host files and processes exist. See docs/security.md.")
    return 0 if all(guards.values()) else exit_codes.NO_SANDBOX


def _try_guards(session: Session) -> dict[str, bool]:
    """Returns whether the sandbox refuses each of some actions. Their targets are this command's own."""
    if (result := session.run("import os, socket")).status != "ok":
        raise KernelError(result.errors)
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        file = Path(folder, "private")
        file.touch()
        attempts = {
            "reading a host file": f"open({str(file)!r}).close()",
            "changing a host file": f"os.chmod({str(file)!r}, 0o600)",
            "changing the interpreter": "open(os.__file__, 'r+').close()",
            "connecting to a host port": f"socket.create_connection({server.getsockname()!r}, 5).close()",
        }
        return {action: _is_refused(session, code) for action, code in attempts.items()}


def _is_refused(session: Session, code: str) -> bool:
    return session.run(f"try:\n    {code}\nexcept OSError:\n    print('refused')").output.strip() == "refused"
