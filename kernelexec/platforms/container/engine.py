"""The container engine on this machine, through the `docker` SDK. All of it blocks."""

import contextlib
import difflib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.models import containers

from kernelexec import background
from kernelexec.errors import KernelStartError, OptionError, SandboxError
from kernelexec.platforms.container.options import OWN_KEYS
from kernelexec_kernel import processes
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.platforms.process import KEEPER

LABEL = "kernelexec"
"""Every container has this label, with its purpose as the value."""
HOST_LABEL = "kernelexec.host-pid"

SELINUX = Path("/sys/fs/selinux/enforce")
_API_SECONDS = 600
_ABANDONED_AFTER_SECONDS = 3600
_KEYS = (*containers.RUN_CREATE_KWARGS, *containers.RUN_HOST_CONFIG_KWARGS, *OWN_KEYS)
_SPLIT_KEYS = ("ports", "volumes", "network", "networking_config")
_START_ONE = (
    "Start Docker, or Podman's service with `systemctl --user start podman.socket`. "
    "If its socket is in an unusual place, set DOCKER_HOST=unix:///path/to/it."
)

_log = logging.getLogger("kernelexec")


class Engine:
    def __init__(self) -> None:
        self.socket = _find_socket()
        self._warnings: set[str] = set()
        try:
            self.api: Any = docker.APIClient(f"unix://{self.socket}", version="auto", timeout=20)
            self.api.trust_env = False  # A proxy has no part in a local socket, and looking for one is slow.
            self.is_podman = "podman" in str(self.api.version().get("Components")).lower()
            # An engine that root runs is never rootless, and asking Podman takes a while.
            info = self.api.info() if os.getuid() else {}
            self.is_rootless = bool(info.get("Rootless")) or "rootless" in str(info.get("SecurityOptions"))
        except (DockerException, OSError) as error:
            is_denied = self.socket.exists() and not os.access(self.socket, os.W_OK)
            fix = "This user may not use it: join its group, or run a rootless engine." if is_denied else _START_ONE
            raise SandboxError(f"No container engine answers at {self.socket} ({error}). {fix}") from error
        self.api.timeout = _API_SECONDS

    def describe_image(self, name: str) -> dict[str, Any] | None:
        with self.explained(f"look up the image {name!r}"), contextlib.suppress(NotFound):
            return dict(self.api.inspect_image(name))
        return None

    def arguments(self, config: dict[str, Any]) -> dict[str, Any]:
        """Turns the keys of the SDK's `containers.run` into a request, with no call to the engine."""
        for key in config:
            if key not in (*_KEYS, *_SPLIT_KEYS):
                similar = difflib.get_close_matches(key, (*_KEYS, *_SPLIT_KEYS), n=1)
                advice = f"did you mean {similar[0]!r}?" if similar else "see the docker SDK's containers.run()"
                raise OptionError(f"Unknown key {key!r} in docker_config: {advice}")
        config = {"use_config_proxy": False, **config, "version": self.api.api_version}
        given = list(config.get("security_opt") or ())
        # SELinux keeps containers out of unlabelled folders, and a label would change the user's own files for good.
        if SELINUX.exists() and not any(each.startswith("label") for each in given):
            config["security_opt"] = [*given, "label=disable"]
        namespace = config.pop("userns_mode", None)  # The SDK knows only Docker's modes.
        try:
            arguments: dict[str, Any] = containers._create_container_args(config)  # type: ignore[attr-defined]
        except (DockerException, TypeError, ValueError, AttributeError) as error:
            raise OptionError(f"Invalid docker_config: {error}") from error
        if namespace:
            arguments["host_config"]["UsernsMode"] = namespace
        return arguments

    def create(self, purpose: str, config: dict[str, Any]) -> str:
        labels = {**config.get("labels", {}), LABEL: purpose, HOST_LABEL: str(os.getpid())}
        created = self.api.create_container(**self.arguments(config | {"labels": labels}))
        container, warnings = str(created["Id"]), set(created.get("Warnings") or ())
        # Docker drops a limit that it cannot enforce with a warning, and rootless Podman without one.
        if config.get("mem_limit") and not self.api.inspect_container(container)["HostConfig"].get("Memory"):
            self.remove(container)
            told = "".join(f" It said: {warning}" for warning in warnings)
            raise SandboxError(
                "The container engine has discarded the memory limit. Turn on the memory controller, which a rootless "
                f"engine has only with cgroup v2, or pass max_memory=None and no memory_limit.{told}"
            )
        for warning in warnings - self._warnings:
            _log.warning("The container engine warns: %s", warning)
        self._warnings |= warnings
        return container

    def launch(self, config: dict[str, Any]) -> tuple[str, socket.socket]:
        """Starts a container, and returns its id and its attached streams. Its input ends when the socket does."""
        with self.explained("start a container"), contextlib.ExitStack() as undo:
            container = self.create("session", config | {"stdin_open": True, "auto_remove": True})
            undo.callback(self.remove, container)
            attached = self.api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            with contextlib.closing(attached._response):
                connection = undo.enter_context(socket.socket(fileno=os.dup(attached.fileno())))
            background.close_in_forks(connection)
            self.api.start(container)
            undo.pop_all()
        return container, connection

    @contextlib.contextmanager
    def finished(
        self, purpose: str, config: dict[str, Any], on_output: Callable[[bytes], None]
    ) -> Iterator[tuple[str, int]]:
        """Runs a container to its end. Yields it and its exit code, and then removes it."""
        container = self.create(purpose, config)
        try:
            with contextlib.closing(self.api.attach(container, stream=True)) as output:
                self.api.start(container)
                for chunk in output:
                    on_output(chunk)
            yield container, self.api.wait(container)["StatusCode"]
        finally:
            self.remove(container)

    def find_keeper(self, container: str) -> int | None:
        """Returns the pid of a container's keeper, if this process can see it. In a virtual machine it cannot."""
        with contextlib.suppress(DockerException, OSError):
            first = self.api.inspect_container(container)["State"]["Pid"]
            if first and container.encode() in proc.read(f"{first}/cgroup"):
                found = map(proc.describe, processes.descendants(first))
                return next((each.pid for each in found if each and each.name == KEEPER), None)
        return None

    def remove(self, container: str) -> None:
        try:
            try:
                self.api.remove_container(container, force=True, v=True)
            except APIError as error:
                if error.status_code != 409:
                    raise
                self.api.wait(container, condition="removed", timeout=30)  # The engine is at it already.
        except NotFound:
            pass
        except (DockerException, OSError) as error:
            _log.debug("The container %s was left to remove itself: %s", container[:12], error)

    def remove_abandoned(self) -> None:
        """Removes the stopped containers that a host leaves if it is killed while it starts one or builds an image."""
        with contextlib.suppress(DockerException, OSError):
            for each in self.api.containers(all=True, filters={"label": HOST_LABEL, "status": ["created", "exited"]}):
                if each["Created"] < time.time() - _ABANDONED_AFTER_SECONDS:
                    self.remove(each["Id"])

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            raise KernelStartError(f"The container engine could not {action}: {error.explanation}") from error
        except (DockerException, OSError) as error:
            raise KernelStartError(
                f"The container engine at {self.socket} could not {action}: {error}. Is it still running?"
            ) from error


def _find_socket() -> Path:
    address = os.environ.get("DOCKER_HOST", "").strip() or _address_in_context()
    if address:
        scheme, _, path = address.partition("://")
        if scheme.lower() not in ("unix", "http+unix"):
            raise SandboxError(
                f"The container engine has to be on this machine, since sessions mount its folders, and a {scheme} "
                "address may lead to another. Set DOCKER_HOST=unix:///path/to/the/engine's/socket."
            )
        return Path("/", path)
    personal = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    usual = [Path("/var/run/docker.sock"), personal / "docker.sock", personal / "podman/podman.sock"]
    usual += [Path("/run/podman/podman.sock"), Path(os.path.expanduser("~/.docker/run/docker.sock"))]
    present = [path for path in usual if os.path.exists(path)]
    if not present:
        raise SandboxError(f"No container engine was found at {', '.join(map(str, usual))}. {_START_ONE}")
    return min(present, key=lambda path: not os.access(path, os.W_OK))


def _address_in_context() -> str | None:
    """Returns where `docker context use` has pointed the command line."""
    with contextlib.suppress(DockerException, OSError, ValueError):
        context: Any = docker.ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
        if context and context.name != "default":
            return str(context.Host)
    return None
