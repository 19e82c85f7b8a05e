"""The seam between sessions and the places where kernels run."""

import functools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.languages import Languages
from kernelexec.kernel.launchers.folders import Layout, Scratch
from kernelexec.kernel.launchers.sandbox_options import ConfinedOptions
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.options import Options
from kernelexec.requirements import package_name
from kernelexec.workspace.names import WORKSPACE_PATHS


class Provisioner(ABC):
    """Starts kernels for one manager. Its coroutines run on the engine's loop."""

    python_worker: str
    """This is the worker that runs Python cells."""
    languages: Languages
    isolation: str
    """This is what keeps kernels from the host, or "none"."""
    shared_packages: Path | None = None
    """This is the folder for the executor's `packages`, which every kernel can read."""
    mounts_workspace_aliases = False
    """This says whether kernels have a file system of their own, with the workspace at the paths that models expect."""
    can_branch = False
    """This says whether `branch` can start a kernel that shares another's memory."""
    has_small_kernels = False
    """This says whether it can also start kernels with fewer libraries loaded, whose snapshots cost less."""
    _options: Options
    _scratch: Scratch

    @functools.cached_property
    def environment(self) -> ExecutionEnvironment:
        """Returns what cells will find. The first use may block while the interpreter is asked."""
        found, options = self._survey(), self._options
        confined = options if isinstance(options, ConfinedOptions) else ConfinedOptions()
        allowed = confined.allowed_modules
        roots = {name.partition(".")[0] for name in allowed or ()}
        libraries = [*found.libraries, *map(package_name, confined.packages or ())]
        has_alias = self.mounts_workspace_aliases and "/mnt/data" in self.workspace_aliases(options.working_directory)
        return ExecutionEnvironment(
            libraries=tuple(dict.fromkeys(each for each in libraries if allowed is None or each.split()[0] in roots)),
            programs=found.programs,
            workspace_path="/mnt/data" if has_alias else None,
            mounts=tuple((str(mount.path), mount.writable) for mount in confined.mounts or ()),
        )

    def workspace_aliases(self, directory: Path | None) -> list[str]:
        """Returns the usual paths of a workspace, without those that a folder of the host's is at or in."""
        taken = [*self._mount_paths(), *filter(None, [directory])]
        return [
            alias
            for alias in WORKSPACE_PATHS
            if not any(path.is_relative_to(alias) or Path(alias).is_relative_to(path) for path in taken)
        ]

    def missing_folders(self, directory: Path | None) -> list[str]:
        """Returns the folders that models expect and that cells cannot use."""
        if self.mounts_workspace_aliases:
            return []
        if self.is_trusted:
            return [path for path in WORKSPACE_PATHS if not Path(path).exists()]
        return [*WORKSPACE_PATHS, "/tmp", "/dev/shm"]

    def usable_paths(self) -> list[str]:
        """Returns the host paths, other than a workspace, beneath which cells may have files."""
        state = [self._options.state_dir] if self._options.state_dir else []
        return [str(path) for path in (self._scratch.root, *state, *self._mount_paths())]

    def _mount_paths(self) -> list[Path]:
        mounts = self._options.mounts if isinstance(self._options, ConfinedOptions) else None
        return [mount.path for mount in mounts or ()]

    @abstractmethod
    def _survey(self) -> ExecutionEnvironment:
        """Finds the libraries and programs that kernels have."""

    @property
    def is_trusted(self) -> bool:
        """Tells whether the kernels' code could do whatever the host can, so that unpickling their values adds no
        risk.
        """
        return self.isolation == "none"

    @abstractmethod
    async def start(self, layout: Layout, *, small: bool = False) -> Kernel:
        """Starts a kernel, and returns it ready for its first Python cell."""

    async def branch(self, layout: Layout, parent: Kernel, snapshot: int) -> Kernel:
        """Starts a kernel whose Python worker is a copy of one of the parent's snapshots, and has yet to be started."""
        raise NotImplementedError

    @abstractmethod
    async def wait_until_warm(self, *, small: bool = False) -> None:
        """Returns once new kernels are as quick as they will get."""

    @abstractmethod
    async def close(self) -> None:
        """Releases what the provisioner holds, after all of its kernels have been closed."""

    def check_directory(self, directory: Path) -> None:  # noqa: B027
        """Raises if kernels cannot be given this working directory."""

    def conditions(self) -> object:
        """Returns whatever a kernel takes from the host when it starts.

        One started under other conditions is out of date.
        """
        return None


class Launcher(ABC):
    """A way to run kernels, to be given to a `SessionManager`. Its methods are not for users to call or override."""

    _options: ClassVar[type[Options]] = Options

    @abstractmethod
    def _provision(self, options: Options, scratch: Scratch) -> Provisioner:
        """Checks that `options` can be honoured, and starts nothing yet."""
