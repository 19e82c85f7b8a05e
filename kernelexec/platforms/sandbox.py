"""Kernels that the operating system keeps apart from the host and from each other."""

import contextlib
import functools
import os
import shlex
import shutil
import site as python_site
import sys
from dataclasses import replace
from pathlib import Path
from typing import cast

from kernelexec.errors import KernelStartError, OptionError, UnsupportedError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.limits import watcher
from kernelexec.kernel.limits.budget import MEGABYTE, DiskLimit, KernelLimits
from kernelexec.kernel.link import Link
from kernelexec.options import Options, is_startup_variable
from kernelexec.platforms import library_limits, system_files
from kernelexec.platforms.base import Launcher, Provisioner
from kernelexec.platforms.compiler import Compiler
from kernelexec.platforms.exposure import (
    INSIDE,
    TEMPORARY_MODE,
    Bind,
    check_exposable,
    check_targets,
    host_code_in,
    original_of,
)
from kernelexec.platforms.folders import Layout, Scratch
from kernelexec.platforms.forking import KERNEL_DEFAULTS, ForkingProvisioner
from kernelexec.platforms.isolation import ISOLATION_FIXES, choose_isolation
from kernelexec.platforms.linux import branching
from kernelexec.platforms.linux.guard import LinuxGuard
from kernelexec.platforms.linux.launcher import library_path
from kernelexec.platforms.sandbox_options import KeptOptions, Mount, SandboxOptions
from kernelexec.system.machine import machine_memory, processor_quota
from kernelexec_kernel.wire import Message

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_CODE_SEARCH_PATHS = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONUSERBASE",
    "PYTHONPYCACHEPREFIX",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "HOME",
)
_READ_ONLY = ("shared_packages", "bytecode", "loading")


class SandboxLauncher(Launcher):
    """Runs each kernel in the best sandbox that the machine has. Where it has none, this refuses."""

    _options = SandboxOptions

    def _provision(self, options: Options, scratch: Scratch) -> Provisioner:
        assert isinstance(options, SandboxOptions)
        return _SandboxProvisioner(options, scratch)


class _SandboxProvisioner(ForkingProvisioner):
    _options: SandboxOptions

    def __init__(self, options: SandboxOptions, scratch: Scratch) -> None:
        super().__init__(options, scratch, choose_isolation(options.isolation))
        self.mounts_workspace_aliases = self.isolation == "namespaces"
        self._check_network()
        scratch.keep_out_of([*(mount.path for mount in self._mounts), *filter(None, [options.working_directory])])
        if options.working_directory:
            self.check_directory(options.working_directory)
        self._check_mounts(options.working_directory)
        self.shared_packages = scratch.new_folder("shared") / "packages" if options.packages else None
        # These are made on first use, and shared with the copies for sessions that have options of their own.
        python = self.python
        self._compiler = functools.cache(lambda: Compiler(python, scratch.new_folder("bytecode")))
        self._font_cache = functools.cache(lambda: _font_cache(scratch))

    def _check_session(self, own: KeptOptions, directory: Path | None) -> None:
        self._check_network()
        self._check_mounts(directory)
        programs = [Path(each).resolve() for each in self._machine.env.get("PATH", "").split(os.pathsep) if each]
        for mount in own.mounts or ():
            if (
                isinstance(mount, Mount)
                and mount.writable
                and any(each.is_relative_to(mount.path) for each in programs)
            ):
                raise OptionError(f"{mount.path} cannot be writable: the host runs programs from a folder in it")

    def _check_network(self) -> None:
        if isinstance(self._options.network, list) and not self.mounts_workspace_aliases:
            raise UnsupportedError(
                "A list of hosts needs the namespaces sandbox or a container, since no other can tell addresses "
                f"apart. To use namespaces, {ISOLATION_FIXES['namespaces']}."
            )

    @property
    def can_branch(self) -> bool:
        # With the host's network, Landlock keeps its abstract sockets out of reach, and other sandboxes with them.
        has_snapshots = self.python_worker == "python" and self._options.undo_depth != 0
        return self.isolation == "namespaces" and has_snapshots and self._options.network is not True

    def _check_mounts(self, directory: Path | None) -> None:
        check_targets(self._mounts, self.python, directory)
        for mount in self._mounts:
            self._check_exposure(mount.path, mount.writable)
            if not self.mounts_workspace_aliases and mount._inside.resolve() != mount.path.resolve():
                raise UnsupportedError(
                    f"This sandbox cannot show {mount.path} at {mount.target}. Leave out the target, or use namespaces."
                )
            if (
                not self.mounts_workspace_aliases
                and mount.writable
                and (code := host_code_in(mount.path, [self.python]))
            ):
                raise OptionError(
                    f"Without namespaces, the sandbox cannot keep {code[0]} read-only inside the writable {mount.path}"
                )

    async def branch(self, layout: Layout, parent: Kernel, snapshot: int) -> Kernel:
        parents = cast(LinuxGuard, parent.guard)  # Only Linux has namespaces.
        front = await branching.make_way(parents, snapshot)
        template = (await self._current_templates()).choose(small=True)
        kernel, settings = await self._new_kernel(layout)
        settings["sandbox"]["parent"] = {"keeper": parent.pid, "front": front}

        async def prepare(kernel: Kernel) -> Guard:
            await branching.move_snapshot(parents, snapshot, kernel, layout.workspace)
            guard = cast(LinuxGuard, await self._guard(kernel, layout, settings))
            guard.count_from(parents)
            return watcher.watch(guard)

        if not await kernel.start(Link(template.fork()), settings, prepare):
            raise KernelStartError("The template has ended")
        return kernel

    def _limits(self) -> KernelLimits:
        return replace(super()._limits(), processes=self._options.max_processes, tasks=self._options.max_tasks)

    def _disk_limit(self, kernel: Kernel, layout: Layout) -> DiskLimit:
        shared = [layout.directory, *(bind.source for bind in self._binds() if bind.writable)]
        keeps_copies = not self._platform.forks_workers
        # A save holds all that fits in memory, and is on the disk twice while it moves to a fresh worker.
        room = 8 * min(kernel.max_memory, machine_memory())
        return DiskLimit(
            self._options.max_disk * MEGABYTE,
            own=[*layout.charged_folders, kernel.folder],
            temporary=[kernel.folder / "tmp", kernel.folder / "shm", layout.home],
            shared=[path.resolve() for path in shared if path],
            room_for_copies=room + self._limits().snapshot_memory if keeps_copies else room,
            keeps_copies=keeps_copies,
        )

    async def close(self) -> None:
        if self._templates:
            await self._compiler().close()
        await super().close()

    def check_directory(self, directory: Path) -> None:
        self._check_exposure(directory, writable=True)

    def _check_exposure(self, path: Path, writable: bool) -> None:
        check_exposable(path, self._options, self._scratch)
        real = path.resolve()
        if not writable:
            return
        if any(Path(entry).resolve().is_relative_to(real) for entry in self._library_path()):
            raise OptionError(f"LD_LIBRARY_PATH is inside {path}, so the template would run what a cell wrote there")
        for name in _CODE_SEARCH_PATHS:
            entries = (self._options.env or {}).get(name, "").split(os.pathsep)
            if any(os.path.isabs(entry) and Path(entry).resolve().is_relative_to(real) for entry in entries):
                raise OptionError(f"env's {name} is inside {path}, so the template would run what a cell wrote there")
        for mount in self._mounts:
            if not self.mounts_workspace_aliases and not mount.writable and mount.path.resolve().is_relative_to(real):
                raise OptionError(
                    f"Without namespaces, the sandbox cannot keep {mount.path} read-only inside the writable {path}"
                )

    def _expose_shared(self, kernel: Kernel, bind: Bind) -> list[tuple[str, str, bool]]:
        real, path, writable = bind
        code = host_code_in(real, [self.python]) if writable else []
        if code and not self.mounts_workspace_aliases:
            kernel.activity.add_notice(
                f"The working directory is read-only: it holds {code[0].relative_to(real)}, which the host runs and "
                "this sandbox could not protect. To write files, choose another working directory."
            )
            return [(str(real), str(path), False)]
        return [
            (str(real), str(path), writable),
            *((str(each), str(path / each.relative_to(real)), False) for each in code),
        ]

    def _environment(self) -> dict[str, str]:
        search_path = os.pathsep.join(dict.fromkeys((os.path.dirname(self.python), *_SYSTEM_PATH)))
        env = {**KERNEL_DEFAULTS, "PATH": search_path, "LANG": "C.UTF-8", "USER": "sandbox"}
        if self.python == sys.executable and python_site.USER_SITE in sys.path:
            env["PYTHONUSERBASE"] = python_site.getuserbase()  # The host was installed with `pip install --user`.
        if self._library_path():
            env["LD_LIBRARY_PATH"] = os.pathsep.join(self._library_path())
        return env | library_limits.for_cores(processor_quota()) | (self._options.env or {})

    def _note_uncompiled(self, paths: list[str]) -> None:
        self._compiler().add(paths)

    def _library_path(self) -> list[str]:
        return library_path() if self.python == sys.executable else []

    def _template_environment(self) -> dict[str, str]:
        # Only what has to be there at start-up: the rest of `env` may be secrets.
        given = self._options.env or {}
        env = {
            name: value for name, value in self._environment().items() if is_startup_variable(name) or name not in given
        }
        return {"HOME": str(self._scratch.root), "MPLCONFIGDIR": str(self._font_cache())} | env

    def _settings(self, kernel: Kernel, layout: Layout) -> Message:
        own = {"tmp": kernel.folder / "tmp", "exchange": kernel.folder / "exchange", "packages": layout.packages}
        if layout.directory is None:
            own["workspace"] = layout.workspace
        own |= {"shm": kernel.folder / "shm", "home": layout.home, "bytecode": self._compiler().folder}
        own["loading"] = layout.loading
        if self.shared_packages:
            own["shared_packages"] = self.shared_packages
        own["tmp"].mkdir(TEMPORARY_MODE, exist_ok=True)
        for folder in own.values():
            folder.mkdir(exist_ok=True)
        inside = {name: INSIDE[name] if self.isolation == "namespaces" else str(path) for name, path in own.items()}
        exposures = [(str(path), inside[name], name not in _READ_ONLY) for name, path in own.items()]
        exposures += [(str(own["tmp"]), alias, True) for alias in self._temporary_paths(layout.directory)[1:]]
        exposures += [
            (real, path, False) for path, real in self.languages.runtime_paths.items() if os.path.exists(real)
        ]
        exposures += [(os.path.realpath(path), path, False) for path in self._library_path()]
        if kernel.gateway:
            exposures.append((str(kernel.gateway.folder), INSIDE["network"], False))
            exposures.append((str(kernel.gateway.folder / "resolv.conf"), "/etc/resolv.conf", False))
        for bind in self._binds():
            exposures += self._expose_shared(kernel, bind)
        if layout.directory:
            shown = original_of(layout.directory) if self.mounts_workspace_aliases else layout.directory
            inside["workspace"] = str(shown)
            exposures += self._expose_shared(kernel, Bind(layout.directory.resolve(), shown, True))
        home = inside["home"]
        self._copy_font_list(own["tmp"] / ".matplotlib")
        env = self._memory_environment() | {
            "HOME": home,
            "TMPDIR": inside["tmp"],
            "PWD": inside["workspace"],
            "MPLCONFIGDIR": f"{inside['tmp']}/.matplotlib",
        }
        if not self.mounts_workspace_aliases:
            env |= _own_paths_environment(inside["tmp"], inside["shm"], home, env.get("JAVA_TOOL_OPTIONS", ""))
        return {
            "env": env | self._environment(),
            "workspace": inside["workspace"],
            "packages": inside["packages"],
            "shared_packages": inside.get("shared_packages"),
            "bytecode": inside["bytecode"],
            "allowed_modules": self._options.allowed_modules,
            "sandbox": {
                "isolation": self.isolation,
                "network": self._options.network is True,
                "may_have_branches": self.can_branch,
                "exposures": exposures,
                "configuration": system_files.public_configuration(),
                "workspace": inside["workspace"],
                "workspace_aliases": self.workspace_aliases(layout.directory),
                "home": home,
                "max_tasks": self._options.max_tasks,
                "max_open_files": self._options.max_open_files,
                "max_file_bytes": int(self._options.max_file_size * MEGABYTE),
            },
        }

    def _copy_font_list(self, folder: Path) -> None:
        folder.mkdir()
        for fonts in self._font_cache().glob("fontlist-*.json"):
            with contextlib.suppress(OSError):
                shutil.copyfile(fonts, folder / fonts.name)


def _font_cache(scratch: Scratch) -> Path:
    """Returns the folder for Matplotlib's list of fonts, which can take seconds to make and so is kept between runs."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelexec", "matplotlib")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return scratch.new_folder("matplotlib")


def _own_paths_environment(temporary: str, shared_memory: str, home: str, java_options: str) -> dict[str, str]:
    """Points programs away from the usual places, which they can see without namespaces and cannot use."""
    return {
        **({"KERNELEXEC_SHARED_MEMORY": shared_memory} if os.uname().sysname == "Linux" else {}),
        "JOBLIB_TEMP_FOLDER": shared_memory,
        # LibreOffice and Java would use /tmp, and look for the home folder in /etc/passwd.
        "OSL_SOCKET_PATH": temporary,
        "UserInstallation": Path(home, ".config/libreoffice").as_uri(),
        "JAVA_TOOL_OPTIONS": shlex.join(
            [*java_options.split(), f"-Djava.io.tmpdir={temporary}", f"-Duser.home={home}"]
        ),
        "GIT_CONFIG_NOSYSTEM": "1",
        "TAR_OPTIONS": "--no-same-owner",  # The host may be root, and tar would then try to give files away.
    }
