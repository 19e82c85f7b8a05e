"""Imports libraries ahead of the cells that need them, in a template or in a spare kernel."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any

from kernelexec_kernel import processes
from kernelexec_kernel.documents import preview
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import charts, hidden_packages, library
from kernelexec_kernel.workers.python.compat import (
    exit_handlers,
    landlock,
    pools,
    random_state,
    sqlite_connections,
    standard_library,
)
from kernelexec_kernel.workers.python.saving import registering_calls
from kernelexec_kernel.workers.python.shell import get_shell

_TOP_LEVEL_MODULE = re.compile(r"(?!(?:tests?|docs?|examples?|setup)\b)([A-Za-z]\w*)(?:/__init__)?\.py")


def prepare() -> list[Callable[[], object]]:
    charts.install(get_shell())
    preview.install()
    for patches in (
        standard_library,
        sqlite_connections,
        pools,
        registering_calls,
        random_state,
        exit_handlers,
        library,
    ):
        patches.install()
    return [_rehearse]


def _rehearse() -> None:
    for module, rehearse in library.in_use(library.known.rehearsals):
        rehearse(module)


def extend_template(request: Message) -> Message:
    """Imports more modules in a copy of the template, and reports as `load` does."""
    if request["isolation"] == "landlock":  # Libraries keep what they import, so the patches have to come first.
        os.environ["KERNELEXEC_SHARED_MEMORY"] = os.getcwd()
        landlock.install()
    return load(request["modules"], hidden=request["hidden"])


def prepare_spare(shell: Any, request: Message) -> Message:
    """Imports the `modules` that the caller has named and the executor's `packages`, and reports as `load` does."""
    shell.packages.refresh()
    unloaded = load(request["modules"], hidden=False, may_start_threads=True)["unloaded"]
    for package in request["packages"]:
        if load(_modules_of(package), hidden=True).get("threaded"):
            return {"unloaded": unloaded, "threaded": package}
    return {"unloaded": unloaded}


def load(modules: Iterable[str], *, hidden: bool, may_start_threads: bool = False) -> Message:
    """Imports modules. In the result, `unloaded` has each one that failed, with the reason.

    It stops at a module that starts a thread, which forks of this process would lack, and names it in `threaded`.
    """
    unloaded = {}
    for name in modules:
        threads = proc.thread_count()
        try:
            with hidden_packages.hiding(name) if hidden else contextlib.nullcontext():
                importlib.import_module(name)
        except (Exception, SystemExit) as error:
            unloaded[name] = f"{type(error).__name__}: {error}"[:500]
        if (
            processes.may_fork
            and not may_start_threads
            and proc.thread_count() > threads
            and _lasting_threads() > threads
        ):
            return {"unloaded": unloaded, "threaded": name}
    return {"unloaded": unloaded}


def _lasting_threads() -> int:
    """Counts the threads that are left after a fork. Libraries that handle forks, as OpenBLAS does, stop theirs."""
    with contextlib.suppress(ChildProcessError):  # A template's children are reaped for it.
        os.waitpid(processes.spawn(lambda: None), 0)
    return proc.thread_count()


def _modules_of(package: str) -> list[str]:
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        return []
    return [found[1] for file in files if (found := _TOP_LEVEL_MODULE.fullmatch(str(file)))]
