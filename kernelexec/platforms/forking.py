"""Starts kernels on this machine by forking them from a warm template. `sandbox.py` adds the isolation."""

import asyncio
import contextlib
import math
import os
import shutil
import subprocess
import sys
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelexec.background import offload
from kernelexec.errors import OptionError
from kernelexec.kernel.connection import START_SECONDS, Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.languages import Languages, Machine, kernelspecs
from kernelexec.kernel.limits import watcher
from kernelexec.kernel.limits.budget import MEGABYTE, DiskLimit, KernelLimits
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec.kernel.link import Link
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.options import Options, is_startup_variable
from kernelexec.platforms import library_limits
from kernelexec.platforms.base import Launcher, Provisioner
from kernelexec.platforms.exposure import INSIDE
from kernelexec.platforms.folders import Layout, Scratch
from kernelexec.platforms.isolation import choose_platform
from kernelexec.platforms.sandbox_options import KeptOptions, SandboxOptions
from kernelexec.platforms.template import ANALYSIS_MODULES, DATA_MODULES, ENTRY_POINT, Template, Templates
from kernelexec.system.machine import machine_memory, processor_quota
from kernelexec_kernel.wire import Message

KERNEL_DEFAULTS = {
    "MPLBACKEND": "Agg",
    "PYTHONUNBUFFERED": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "OMP_WAIT_POLICY": "PASSIVE",  # On a busy machine, threads that spin keep the one that they wait for off its core.
}
_CONCURRENT_STARTS = 8
# Beyond those kept for undo: one for the running cell, some on their way out, and those that an autosave makes.
_PASSING_SNAPSHOTS = 8


class ForkingProvisioner(Provisioner):
    def __init__(self, options: Options, scratch: Scratch, isolation: str) -> None:
        super().__init__(options, scratch)
        self.python = _find_interpreter(options.python)
        kernel = options.kernel or None
        self.isolation = isolation
        self._platform = choose_platform(isolation)
        machine = Machine(self.python, self.python_worker, {**os.environ, **(options.env or {})})
        if isinstance(options, SandboxOptions):
            shared = [options.working_directory, *(mount.path for mount in options.mounts or () if mount.writable)]
            writable = tuple(place for path in shared if path for place in (path, path.resolve()))
            machine = replace(machine, restricts_modules=options.allowed_modules is not None, cells_write_in=writable)
        self.languages = Languages(machine)
        self._machine = machine
        self._data_modules = DATA_MODULES if kernel is None else ()
        self._templates: dict[frozenset[tuple[str, str]], Templates] = {}
        self._starts = asyncio.Semaphore(_CONCURRENT_STARTS)
        self.has_small_kernels = kernel is None and options.preload is None and self._platform.forks_workers

    @abstractmethod
    def _environment(self) -> dict[str, str]:
        """Returns the environment for a kernel that starts now."""

    @abstractmethod
    def _settings(self, kernel: Kernel, layout: Layout) -> Message:
        """Returns what the kernel's keeper needs to set it up."""

    def _note_uncompiled(self, paths: list[str]) -> None:
        """Does nothing, since a kernel with no sandbox writes its own bytecode."""

    def _template_environment(self) -> dict[str, str]:
        return self._environment()

    def _memory_environment(self) -> dict[str, str]:
        return library_limits.for_memory(self._options.max_memory, processor_quota())

    def _check_session(self, own: KeptOptions, directory: Path | None) -> None:
        """Raises nothing, since only a sandbox has options that depend on the machine."""

    def _interpreters(self) -> list[str]:
        return [self.python]

    def _survey(self) -> ExecutionEnvironment:
        kernel = self._options.kernel
        python = kernelspecs.program_of(self._machine, kernel) if kernel else self.python
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):  # A session will meet the fault.
            command = [python, str(ENTRY_POINT), "libraries"]
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": "/"}
            found = subprocess.check_output(command, env=self._template_environment(), timeout=START_SECONDS, **options)
            return ExecutionEnvironment.model_validate_json(found)
        return ExecutionEnvironment()

    def conditions(self) -> object:
        return self._environment()

    async def start(self, layout: Layout, *, small: bool = False) -> Kernel:
        async with self._starts:
            templates = await self._current_templates()
            kernel = await self._fork(templates.choose(small=small), layout)
            if kernel is None and templates.small.was_ready:
                await templates.close()  # Someone killed one, and its successor may do better.
                templates = await self._current_templates()
                kernel = await self._fork(templates.choose(small=small), layout)
        if kernel is None:
            raise await templates.failure()
        return kernel

    async def wait_until_warm(self, *, small: bool = False) -> None:
        await (await self._current_templates()).wait_until_warm(small=small)

    async def close(self) -> None:
        while self._templates:
            await self._templates.popitem()[1].close()

    async def _current_templates(self) -> Templates:
        env = self._template_environment()
        key = frozenset((name, value) for name, value in env.items() if is_startup_variable(name))
        old = self._templates.get(key)
        if old and old.is_alive:
            return old
        worker, extensions = (self.python_worker, self._extensions()) if self._platform.forks_workers else (None, [])
        new = self._templates[key] = Templates(
            self.python, env, self._scratch.new_folder("template"), worker, self._data_modules, extensions
        )
        if old:
            await old.close()
        return new

    def _extensions(self) -> list[Message]:
        """Returns the requests for larger templates. Only what the caller has not asked for by name is hidden."""
        named = self._options.preload
        groups = [named] if named is not None else ANALYSIS_MODULES if self.has_small_kernels else []
        return [{"modules": modules, "hidden": named is None, "isolation": self.isolation} for modules in groups]

    async def _fork(self, template: Template, layout: Layout) -> Kernel | None:
        kernel, settings = await self._new_kernel(layout)

        async def prepare(kernel: Kernel) -> Guard:
            await kernel.start_worker(self.python_worker)
            return watcher.watch(await self._guard(kernel, layout, settings))

        return kernel if await kernel.start(Link(template.fork()), settings, prepare) else None

    async def _new_kernel(self, layout: Layout) -> tuple[Kernel, Message]:
        """Returns a kernel that is not connected yet, and its settings."""
        folder = self._scratch.new_folder("kernel")
        (folder / "exchange").mkdir()
        layout.loading.mkdir(exist_ok=True)
        is_mounted = self.isolation == "namespaces"
        kernel = Kernel(
            folder,
            self._options.max_output,
            max_memory=self._limits().memory,
            exchange_inside=INSIDE["exchange"] if is_mounted else None,
            loading=(layout.loading, INSIDE["loading"] if is_mounted else str(layout.loading)),
            gateway=await self._new_gateway(folder),
            on_uncompiled=self._note_uncompiled,
        )
        settings: Message = self._settings(kernel, layout) | {"max_memory": self._options.max_memory}
        self._platform.add_settings(kernel, settings, self._limits())
        return kernel, self._complete_settings(kernel, layout, settings)

    async def _guard(self, kernel: Kernel, layout: Layout, settings: Message) -> LimitPolicy:
        """Opens the gateway of a kernel whose first worker has started, and returns its guard."""
        if kernel.gateway:
            await kernel.gateway.open()
        limits = replace(self._limits(), disk=self._disk_limit(kernel, layout))
        return await offload(self._platform.guard, kernel, settings, limits)

    def _limits(self) -> KernelLimits:
        options = self._options
        memory = (options.max_memory or math.inf) * MEGABYTE
        if options.max_snapshot_memory:
            snapshot_memory = options.max_snapshot_memory * MEGABYTE
        else:
            snapshot_memory = 2 * memory if options.max_memory else machine_memory() / 4
        return KernelLimits(memory, snapshot_memory, (options.undo_depth or 1) + _PASSING_SNAPSHOTS)

    def _disk_limit(self, kernel: Kernel, layout: Layout) -> DiskLimit | None:
        return None


def _find_interpreter(python: str | None) -> str:
    """Accepts a program's name or path, or a virtual environment's folder."""
    if python is None:
        return sys.executable
    path = os.path.expanduser(python)
    found = shutil.which(path) or shutil.which(os.path.join(path, "bin", "python"))
    if found is None:
        raise OptionError(f"Invalid python={python!r}: it is neither an interpreter nor a virtual environment")
    return os.path.abspath(found)


class LocalLauncher(Launcher):
    """Runs kernels with no isolation. They inherit the host's environment."""

    def _provision(self, options: Options, scratch: Scratch) -> Provisioner:
        return _LocalProvisioner(options, scratch, "none")


class _LocalProvisioner(ForkingProvisioner):
    def _environment(self) -> dict[str, str]:
        env = {**library_limits.for_cores(processor_quota()), **os.environ, **KERNEL_DEFAULTS}
        # Libraries, ipykernel among them, behave differently when they see this.
        env.pop("PYTEST_CURRENT_TEST", None)
        # So that `!python` and `!pip` mean the kernel's own.
        scripts, search_path = os.path.dirname(self.python), env.get("PATH", os.defpath)
        if search_path.partition(os.pathsep)[0] != scripts:
            env["PATH"] = scripts + os.pathsep + search_path
        return env | (self._options.env or {})

    def _settings(self, kernel: Kernel, layout: Layout) -> Message:
        workspace = layout.workspace
        return {
            "env": self._memory_environment() | self._environment() | {"PWD": str(workspace)},
            "workspace": str(workspace),
            "packages": str(layout.packages),
        }
