"""Starts each kernel in a container of its own."""

import asyncio
import functools
import json
import math
import os
from pathlib import Path
from typing import Any

from kernelexec.background import offload
from kernelexec.errors import KernelStartError, OptionError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.languages import Machine
from kernelexec.kernel.languages.registry import SurveyedLanguages
from kernelexec.kernel.limits import watcher
from kernelexec.kernel.limits.budget import MEGABYTE, KernelLimits, megabytes
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.options import is_startup_variable
from kernelexec.platforms import library_limits
from kernelexec.platforms.base import Provisioner
from kernelexec.platforms.container import images
from kernelexec.platforms.container.engine import Engine
from kernelexec.platforms.container.link import AttachedLink
from kernelexec.platforms.container.options import ContainerOptions
from kernelexec.platforms.exposure import INSIDE, TEMPORARY_MODE, check_exposable, check_targets, host_code_in
from kernelexec.platforms.folders import Layout, Scratch
from kernelexec.platforms.forking import KERNEL_DEFAULTS
from kernelexec.platforms.linux.sampler import ProcSampler
from kernelexec.platforms.sandbox_options import KeptOptions
from kernelexec.platforms.template import STEADY_HASHES
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message

# Each takes one of the threads that all sessions share.
_CONCURRENT_ENGINE_CALLS = 4
_FIRST_CELL_SECONDS = 0.5
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SEARCH_PATHS = ("PATH", "JUPYTER_PATH")
_OWN_IDENTITY = {"user", "userns_mode", "cap_add", "cap_drop", "privileged"}


class ContainerProvisioner(Provisioner):
    isolation = "container"
    mounts_workspace_aliases = True
    _options: ContainerOptions

    def __init__(self, options: ContainerOptions, scratch: Scratch) -> None:
        """Blocks until there is an image that can run a kernel, since the languages depend on it."""
        super().__init__(options, scratch)
        self._calls = asyncio.Semaphore(_CONCURRENT_ENGINE_CALLS)
        self._starting: set[asyncio.Future[None]] = set()
        self._pinned = {mount: mount.path.resolve() for mount in self._mounts}
        self._engine = Engine()
        try:
            self._prepare()
        except BaseException:
            self._engine.api.close()
            raise

    def _prepare(self) -> None:
        options, config = self._options, dict(self._options.docker_config)
        exposed = [*(mount.path for mount in self._mounts), *filter(None, [options.working_directory])]
        self._scratch.keep_out_of(exposed)
        for path in exposed:
            self.check_directory(path)
        self.shared_packages = self._scratch.new_folder("shared") / "packages" if options.packages else None
        self._engine.arguments(config | {"image": options.container_image, "command": []})
        given_env = _as_dict(config, "environment") | (options.env or {})
        self._extra_mounts = config.get("mounts", [])
        self._config = self._confinement() | config | {"labels": _as_dict(config, "labels")}
        if isinstance(extra := config.get("security_opt"), list):
            is_decided = any(str(each).startswith("no-new-privileges") for each in extra)
            self._config["security_opt"] = extra if is_decided else [*extra, "no-new-privileges"]
        search = {name: value for name, value in given_env.items() if name in _SEARCH_PATHS}
        for_survey = self._confinement() | {key: config[key] for key in config.keys() & {"runtime", "security_opt"}}
        for_survey["network_mode"] = "none"
        self._image = images.prepare(self._engine, options.container_image, options.python, search, for_survey)
        survey = self._image.survey
        check_targets(self._mounts, survey.python, options.working_directory)
        folders = self._image.env.get("PATH", _USUAL_PATH).split(":")
        if options.python:  # So that `!python` and `!pip` mean the kernel's own.
            folders.insert(0, os.path.dirname(survey.python))
        self._env = {
            "LANG": "C.UTF-8",
            **STEADY_HASHES,
            **self._image.env,
            **KERNEL_DEFAULTS,
            "PATH": ":".join(dict.fromkeys(folders)),
            "HOME": INSIDE["home"],
            "TMPDIR": INSIDE["tmp"],
            "USER": "sandbox",
            **library_limits.for_cores(options.processor_quota),
            **given_env,
        }
        # Whoever can ask the engine sees these. The rest may be secrets, and goes over the link.
        self._config["environment"] = {
            name: value for name, value in self._env.items() if is_startup_variable(name) or name not in given_env
        }
        machine = Machine(survey.python, self.python_worker, {}, restricts_modules=options.allowed_modules is not None)
        self.languages = SurveyedLanguages(machine, survey, f"the image {options.container_image!r}")

    def _check_session(self, own: KeptOptions, directory: Path | None) -> None:
        check_targets(self._mounts, self._image.survey.python, directory)
        for mount in self._mounts:
            self.check_directory(mount.path)
        if own.network is not None:
            if self._options.docker_config.keys() & {"network_mode", "network"}:
                raise OptionError("A session cannot have its own network, since docker_config sets it")
            self._config = self._config | {"network_mode": self._confinement()["network_mode"]}
        if own.max_memory:
            if self._options.docker_config.keys() & {"mem_limit", "memswap_limit"}:
                raise OptionError("A session cannot have its own max_memory, since docker_config sets the limit")
            self._config = self._config | dict.fromkeys(("mem_limit", "memswap_limit"), self._options.memory_cap)

    def _survey(self) -> ExecutionEnvironment:
        survey = self._image.survey  # A kernelspec may run another of the image's interpreters.
        return ExecutionEnvironment(
            libraries=() if self._options.kernel else survey.libraries, programs=survey.programs
        )

    def check_directory(self, directory: Path) -> None:
        check_exposable(directory, self._options, self._scratch)
        if self._engine.socket.resolve().is_relative_to(directory.resolve()):
            raise OptionError(f"{directory} cannot be exposed to a container: it holds the engine's own socket")

    async def start(self, layout: Layout, *, small: bool = False) -> Kernel:
        starting = asyncio.get_running_loop().create_future()
        self._starting.add(starting)
        try:
            return await self._start(layout)
        finally:
            self._starting.remove(starting)
            starting.set_result(None)

    async def _start(self, layout: Layout) -> Kernel:
        cap, own = self._options.memory_cap or 0, self._options.max_memory
        limit = f"{megabytes(own * MEGABYTE)} (max_memory)" if own else f"{megabytes(cap)} (memory_limit)"
        limit = f"memory limit of {limit}" if cap else "share of the machine's memory"
        folder, settings = self._scratch.new_folder("kernel"), self._settings(layout)
        kernel = Kernel(
            folder,
            self._options.max_output,
            max_memory=(settings["max_memory"] or math.inf) * MEGABYTE,
            exchange_inside=INSIDE["exchange"],
            gateway=await self._new_gateway(folder),
        )
        try:
            async with self._calls:
                container, connection = await offload(lambda: self._engine.launch(self._container(kernel, layout)))
        except BaseException:
            await kernel.close()
            raise

        async def prepare(kernel: Kernel) -> Guard:
            if kernel.gateway:
                async with self._calls:
                    await offload(self._send_sockets, container, kernel.gateway.folder, kernel.gateway.listeners())
                await kernel.gateway.open()
            await kernel.start_worker(self.python_worker)
            keeper = await offload(self._engine.find_keeper, container)
            # The engine holds the container to its limits, so the host only measures it.
            return watcher.watch(LimitPolicy(kernel, ProcSampler(keeper), KernelLimits())) if keeper else Guard()

        link = AttachedLink(connection, kernel.activity, limit, functools.partial(self._remove, container))
        if await kernel.start(link, self._complete_settings(kernel, layout, settings), prepare):
            return kernel
        stderr = link.stderr.render().strip()
        raise KernelStartError(
            f"The kernel could not be started in the image {self._options.container_image!r}. "
            + (f"Its stderr:\n{stderr}" if stderr else f"It {kernel.failure}.")
        )

    async def wait_until_warm(self, *, small: bool = False) -> None:
        """Containers share nothing that could be warmed, but a spare should not compete with a waiting session."""
        if self._starting:
            await asyncio.wait(self._starting.copy())
            await asyncio.sleep(_FIRST_CELL_SECONDS)

    async def close(self) -> None:
        await offload(self._engine.remove_abandoned)
        self._engine.api.close()

    def _send_sockets(self, container: str, folder: Path, listeners: list[tuple[str, int]]) -> None:
        """Has a short-lived container set up a session's network, so that the session's own needs no capabilities."""
        output = BoundedText(2000)
        config = images.running(
            self._image.id, self._image.survey.python, "gateway", INSIDE["network"], json.dumps(listeners)
        )
        config["mounts"].append(images.bind(folder, INSIDE["network"], writable=False))
        config |= {
            "user": "0:0",
            "network_mode": f"container:{container}",
            "cap_drop": ["ALL"],
            "cap_add": ["NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW"],
            "read_only": True,
            "labels": self._config["labels"],
        }
        with (
            self._engine.explained("set up an allow-list"),
            self._engine.finished("gateway", config, lambda data: output.add(data.decode(errors="replace"))) as (
                _,
                code,
            ),
        ):
            if code:
                raise KernelStartError(
                    f"The container's network could not be set up for an allow-list:\n{output.render()}"
                )

    async def _remove(self, container: str) -> None:
        async with self._calls:
            await offload(self._engine.remove, container)

    @property
    def _leaves_root(self) -> bool:
        """Tells whether the kernel has to start as the container's root, which alone owns the host user's files."""
        is_root = self._engine.is_rootless and not self._engine.is_podman if os.getuid() else True
        return is_root and not self._options.docker_config.keys() & _OWN_IDENTITY

    def _confinement(self) -> dict[str, Any]:
        options, engine = self._options, self._engine
        config: dict[str, Any] = {
            "user": "0:0" if os.getuid() == 0 else f"{os.getuid()}:{os.getgid()}",
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "network_mode": "bridge" if options.network is True else "none",
            "pids_limit": options.max_tasks,
            "read_only": True,
            "log_config": {"type": "none"},  # Or the engine would keep every message on disk.
        }
        if engine.is_rootless:
            config |= {"userns_mode": "keep-id"} if engine.is_podman else {"user": "0:0"}
        if self._leaves_root:
            config["cap_add"] = ["SETFCAP"]  # Mapping root to another id takes it. It is dropped before any cell.
        if cap := options.memory_cap:
            config |= {"mem_limit": cap, "memswap_limit": cap}
        return config

    def _container(self, kernel: Kernel, layout: Layout) -> dict[str, Any]:
        options = self._options
        plan = {
            "worker": self.python_worker,
            "leave_root": self._leaves_root,
            "memory": options.memory_cap,
            "snapshot_memory": (options.max_snapshot_memory or 0) * MEGABYTE,
            "max_open_files": options.max_open_files,
            "max_file_bytes": int(options.max_file_size * MEGABYTE),
        }
        config = images.running(self._image.id, self._image.survey.python, "container", json.dumps(plan))
        mounts = [*config["mounts"], *self._all_mounts(kernel, layout), *self._extra_mounts]
        return config | self._config | {"mounts": mounts}

    def _all_mounts(self, kernel: Kernel, layout: Layout) -> list[Any]:
        own = {"tmp": kernel.folder / "tmp", "exchange": kernel.folder / "exchange", "packages": layout.packages}
        own["home"] = layout.home
        shared = {target: (source, writable) for source, target, writable in self._binds()}
        if layout.directory:
            self.check_directory(layout.directory)
            shared[layout.directory] = (layout.directory.resolve(), True)
        else:
            own["workspace"] = layout.workspace
        user = str(self._options.docker_config.get("user", "")).partition(":")[0]
        temporary = self._temporary_paths(layout.directory)
        own["tmp"].mkdir(TEMPORARY_MODE, exist_ok=True)
        for folder in (*own.values(), own["tmp"] / "home"):
            folder.mkdir(exist_ok=True)
            if user.isdigit() and os.getuid() == 0:
                os.chown(folder, int(user), -1, follow_symlinks=False)
        for path, (real, writable) in list(shared.items()):
            if real.resolve() != real:
                raise KernelStartError(f"The mount {path} has been replaced by a link")
            # The engine would make these as root, and they could not be removed.
            for root in filter(path.is_relative_to, temporary):
                (own["tmp"] / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            for code in host_code_in(real) if writable else ():
                shared[path / code.relative_to(real)] = (code, False)
        binds = {Path(INSIDE[name]): (folder, True) for name, folder in own.items()}
        binds |= dict.fromkeys(map(Path, temporary), (own["tmp"], True)) | shared
        if self.shared_packages:
            self.shared_packages.mkdir(exist_ok=True)
            binds[Path(INSIDE["shared_packages"])] = (self.shared_packages, False)
        if kernel.gateway:
            binds[Path(INSIDE["network"])] = (kernel.gateway.folder, False)
            binds[Path("/etc/resolv.conf")] = (kernel.gateway.folder / "resolv.conf", False)
        # What is read-only inside the workspace has to be so under each of its names.
        workspace = layout.directory or Path(INSIDE["workspace"])
        inner = {path.relative_to(workspace): bind for path, bind in binds.items() if path.is_relative_to(workspace)}
        for alias in self.workspace_aliases(layout.directory):
            if self._is_free(alias):
                binds |= {alias / path: bind for path, bind in inner.items()}
        return [images.bind(real, path, writable=writable) for path, (real, writable) in sorted(binds.items())]

    def _is_free(self, alias: str) -> bool:
        """Tells whether a folder can be mounted at an alias.

        An image's /home/user may hold its interpreter or a mount.
        """
        volumes = self._options.docker_config.get("volumes") or ()
        given = [*(volumes.values() if isinstance(volumes, dict) else volumes), *self._extra_mounts]
        return alias != "/home/user" and alias not in str(given) and not self._image.survey.python.startswith(alias)

    def _settings(self, layout: Layout) -> Message:
        options, workspace = self._options, str(layout.directory or INSIDE["workspace"])
        limits = library_limits.for_memory(options.usable_memory, options.processor_quota)
        return {
            "env": {"PWD": workspace} | limits | self._env,
            "workspace": workspace,
            "packages": INSIDE["packages"],
            "shared_packages": self.shared_packages and INSIDE["shared_packages"],
            "allowed_modules": options.allowed_modules,
            "max_memory": options.usable_memory,
            "sandbox": {"isolation": self.isolation, "network": options.network is True},
        }


def _as_dict(config: dict[str, Any], key: str) -> dict[str, str]:
    """Returns a setting that the SDK takes either as a dict or as a list of NAME=VALUE."""
    given = config.get(key, {})
    if isinstance(given, list):
        return dict(str(each).partition("=")[::2] for each in given)
    if not isinstance(given, dict):
        raise OptionError(f"Invalid docker_config: {key} should be a dict, or a list of NAME=VALUE")
    return {str(name): str(value) for name, value in given.items()}
