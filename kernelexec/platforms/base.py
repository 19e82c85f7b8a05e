"""The seam between sessions and the places where kernels run."""

import copy
import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from kernelexec.background import offload
from kernelexec.errors import OptionError, UnsupportedError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.languages import Languages
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.network.secrets import placeholder, require_reachable
from kernelexec.options import Options, resolve_memory
from kernelexec.platforms.exposure import INSIDE, Bind, host_code_in
from kernelexec.platforms.folders import Layout, Scratch
from kernelexec.platforms.sandbox_options import ConfinedOptions, KeptOptions, Mount
from kernelexec.platforms.template import STEADY_HASHES
from kernelexec.requirements import package_name
from kernelexec.workspace.names import TEMPORARY_PATHS, WORKSPACE_PATHS
from kernelexec_kernel.wire import Message

if TYPE_CHECKING:
    from kernelexec.network.gateway import Gateway


class Provisioner(ABC):
    """Starts kernels for one manager. Its coroutines run on the engine's loop."""

    languages: Languages
    isolation: str
    """This is what keeps kernels from the host, or "none"."""
    shared_packages: Path | None = None
    """This is the folder for the executor's `packages`, which every kernel can read."""
    mounts_workspace_aliases = False
    """This says whether kernels have a file system of their own, with the workspace at the paths that models expect."""
    has_small_kernels = False
    """This says whether it can also start kernels with fewer libraries loaded, whose snapshots cost less."""
    _session_env: Mapping[str, str] = {}
    _cwd: str | None = None
    _pinned: Mapping[Mount, Path] = {}
    """These mounts' paths were resolved before any cell could put a link in the way."""

    def __init__(self, options: Options, scratch: Scratch) -> None:
        self.python_worker = f"kernelspec:{options.kernel}" if options.kernel else "python"
        """This is the worker that runs Python cells."""
        self._options = options
        self._scratch = scratch

    def for_session(self, own: KeptOptions, directory: Path | None) -> Self:
        """Returns a provisioner whose kernels have a session's options, or raises if they cannot be honoured."""
        if own.network is not None and self.is_trusted:
            raise UnsupportedError("network needs a sandbox. Without one, cells can reach all that the host can.")
        require_reachable(own.secrets or {}, self._options.allowed_network if own.network is None else own.network)
        for name in {*self._options.secrets, *own.secret_names} & (own.env or {}).keys():
            raise OptionError(f"{name} is both in env and a secret, so give it only as a secret")
        if not own.of_kernel:
            return self
        mounts = [each for each in own.mounts or () if isinstance(each, Mount)]
        if len(mounts) < len(own.mounts or ()):
            raise OptionError("A Share names a folder of a server. Here, use Mount(path=..., target=...).")
        if mounts and self.is_trusted:
            raise UnsupportedError("Mounts need a sandbox. Without one, cells can use the host's paths as they are.")
        for mount in mounts:
            if not mount.path.exists():
                raise OptionError(f"Invalid mounts: {mount.path} does not exist")
            if (real := mount.path.resolve()) != mount.path:
                raise OptionError(
                    f"Invalid mounts: {mount.path} is not a real path, and a cell could have made a link in it. "
                    f"If {real} is what you mean, give that."
                )
        changes: dict[str, object] = {"max_memory": resolve_memory(own.max_memory)} if own.max_memory else {}
        if own.network is not None:
            changes["network"] = own.network
        if mounts:
            changes["mounts"] = [*self._mounts, *mounts]
        placeholders = {name: placeholder(name) for name in own.secret_names}
        derived = copy.copy(self)
        derived._options, derived._session_env = (
            self._options.model_copy(update=changes),
            (own.env or {}) | placeholders,
        )
        derived._cwd = own.cwd
        derived._pinned = {**self._pinned, **{mount: mount.path for mount in mounts}}
        derived._check_session(own, directory)
        return derived

    @abstractmethod
    def _check_session(self, own: KeptOptions, directory: Path | None) -> None:
        """Raises if this provisioner, which has just taken a session's options, cannot honour them."""

    def other_folders(self, layout: Layout, temporary: Path) -> dict[Path, Path | None]:
        """Maps the folders other than the workspace, as cells name them, to the host's. None is one not to be used."""
        if self.is_trusted:
            return {}
        folders: dict[Path, Path | None] = {temporary: temporary, layout.home: layout.home}
        if paths := [Path(each) for each in self._temporary_paths(layout.directory)]:
            folders = {**dict.fromkeys(paths, temporary), Path(INSIDE["home"]): layout.home}
        binds = self._binds()
        folders |= {bind.target: bind.source if bind.writable and bind.source.is_dir() else None for bind in binds}
        if layout.directory:
            binds.append(Bind(layout.directory.resolve(), layout.directory, True))
        for source, target, _ in binds:
            folders |= {target / code.relative_to(source): None for code in host_code_in(source, self._interpreters())}
        # Under the temporary folder's other name, what is mounted in it is a bare mount point, which has to stay.
        for mounted in [*folders, *filter(None, [layout.directory])]:
            for path, other in itertools.permutations(paths, 2):
                if mounted.is_relative_to(path):
                    folders.setdefault(other / mounted.relative_to(path), None)
        return folders

    async def _new_gateway(self, folder: Path) -> "Gateway | None":
        """Returns the gateway for a kernel that has yet to start in `folder`, if it has an allow-list."""
        if not isinstance(entries := self._options.allowed_network, list):
            return None
        from kernelexec.network.gateway import Gateway  # Its libraries are slow to import.

        return await offload(Gateway, entries, folder / "network")

    def _complete_settings(self, kernel: Kernel, layout: Layout, settings: Message) -> Message:
        """Adds what every kind of kernel takes alike: the session's own options, the tools, secrets and gateway."""
        if self._cwd:
            settings["cwd"] = {"path": self._cwd, "aliases": self.workspace_aliases(layout.directory)}
        env = settings["env"] | {name: placeholder(name) for name in self._options.secrets} | dict(self._session_env)
        if gateway := kernel.gateway:
            way_out = {"folder": str(gateway.folder), "listeners": gateway.listeners(), "has_pypi": gateway.has_pypi}
            settings["sandbox"]["gateway"] = way_out
            env |= gateway.environment(INSIDE["network"])
        tools = [tool.describe() for tool in self._options.tools.values()]
        return settings | {"env": STEADY_HASHES | env, "tools": tools}

    def _interpreters(self) -> list[str]:
        """Returns the interpreters that kernels run outside their sandbox."""
        return []

    @property
    def _mounts(self) -> list[Mount]:
        return (self._options.mounts or []) if isinstance(self._options, ConfinedOptions) else []

    def _binds(self) -> list[Bind]:
        return [
            Bind(self._pinned.get(each) or each.path.resolve(), each._inside, each.writable) for each in self._mounts
        ]

    @functools.cached_property
    def environment(self) -> ExecutionEnvironment:
        """Returns what cells will find. The first use may block while the interpreter is asked."""
        found, options = self._survey(), self._options
        confined = options if isinstance(options, ConfinedOptions) else ConfinedOptions()
        allowed = confined.allowed_modules
        roots = {name.partition(".")[0] for name in allowed or ()}
        libraries = [*found.libraries, *map(package_name, confined.packages or ())]
        aliases = self.mounted_aliases(options.working_directory)
        return ExecutionEnvironment(
            libraries=tuple(dict.fromkeys(each for each in libraries if allowed is None or each.split()[0] in roots)),
            programs=found.programs,
            workspace_paths=aliases,
            mounts=tuple((str(mount._inside), mount.writable) for mount in self._mounts),
        )

    def workspace_aliases(self, directory: Path | None) -> list[str]:
        """Returns the usual paths of a workspace, without those that a folder of the host's is at or in."""
        taken = [*self.mount_paths(), *filter(None, [directory])]
        return [
            alias
            for alias in WORKSPACE_PATHS
            if not any(path.is_relative_to(alias) or Path(alias).is_relative_to(path) for path in taken)
        ]

    def mounted_aliases(self, directory: Path | None) -> tuple[str, ...]:
        """Returns the usual paths at which cells really find their workspace."""
        return tuple(filter(self._is_free, self.workspace_aliases(directory)))

    def _temporary_paths(self, directory: Path | None) -> list[str]:
        """Returns the usual paths at which cells find their temporary folder. A folder of the host's may cover one."""
        taken = [*self.mount_paths(), *filter(None, [directory])]
        first, *others = TEMPORARY_PATHS
        free = [each for each in others if self._is_free(each) and not any(map(Path(each).is_relative_to, taken))]
        return [first, *free] if self.mounts_workspace_aliases else []

    def _is_free(self, alias: str) -> bool:
        """Tells whether a folder can be mounted at an alias, which the interpreter may be in."""
        needed = [*self._interpreters(), *map(os.path.realpath, self._interpreters()), __file__]
        return self.mounts_workspace_aliases and not any(Path(each).is_relative_to(alias) for each in needed)

    def missing_folders(self, directory: Path | None) -> list[str]:
        """Returns the folders that models expect and that cells cannot use."""
        if self.mounts_workspace_aliases:
            return []
        if self.is_trusted:
            return [path for path in WORKSPACE_PATHS if not Path(path).exists()]
        return [*WORKSPACE_PATHS, *TEMPORARY_PATHS, "/dev/shm"]

    def usable_paths(self) -> list[str]:
        """Returns the host paths, other than a workspace, beneath which cells may have files."""
        state = [self._options.state_folder] if self._options.state_folder else []
        return [str(path) for path in (self._scratch.root, *state, *self.mount_paths())]

    @property
    def has_network(self) -> bool:
        return bool(self._options.allowed_network)

    def source_of(self, path: Path) -> tuple[Path, Path] | None:
        """Returns the host's folder and the path in it, for a file that cells see outside the session's own folders."""
        if self.is_trusted:
            return Path(os.path.realpath(path.parent)), Path(path.name)
        for source, target, _ in sorted(self._binds(), key=lambda each: -len(each.target.parts)):
            if path.is_relative_to(target):
                return (source.parent, Path(source.name)) if path == target else (source, path.relative_to(target))
        return None

    def mount_paths(self) -> list[Path]:
        """Returns the paths at which cells see the mounts."""
        return [mount._inside for mount in self._mounts]

    @abstractmethod
    def _survey(self) -> ExecutionEnvironment:
        """Finds the libraries and programs that kernels have."""

    @property
    def is_trusted(self) -> bool:
        """Tells whether the kernels' code could do whatever the host can, so that unpickling their values adds no
        risk.
        """
        return self.isolation == "none"

    @property
    def can_branch(self) -> bool:
        """Tells whether `branch` can start a kernel that shares another's memory."""
        return False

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
