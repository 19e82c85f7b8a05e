"""The executors, one for each place where code can run, and the choice of one by name."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

from kernelexec.api.base import BaseCodeExecutor, ManagedExecutor
from kernelexec.api.keywords import (
    BuiltInKeywords,
    ContainerKeywords,
    DefinitionKeywords,
    E2BKeywords,
    ExecutorKeywords,
    LocalKeywords,
    RayKeywords,
    RemoteKeywords,
    VertexKeywords,
)
from kernelexec.errors import OptionError
from kernelexec.options import DefaultSeconds
from kernelexec.platforms import ContainerLauncher, LocalLauncher, SandboxLauncher
from kernelexec.remote.http import RemoteService
from kernelexec.remote.http.options import Address
from kernelexec.remote.ray import RayService
from kernelexec.remote.vendors.e2b import E2BService
from kernelexec.remote.vendors.vertex import LONGEST_CELL, VertexService
from kernelexec.tool_definition import ToolDefinition

if TYPE_CHECKING:
    from kernelexec.remote.http.client import HttpPool


DEFAULT = "builtin"
DEFAULT_IMAGE = "python:3.12-slim"
_SANDBOX_SECONDS, _LOCAL_SECONDS = DefaultSeconds(30), DefaultSeconds(60)


class BuiltInCodeExecutor(ManagedExecutor):
    """Runs each session in its own sandbox, which sees its workspace and nothing else of the host's.

    `allowed_modules` lists what cells may import, and None allows all. `max_memory` is in MB, or "auto" for
    a third of the memory of the machine or its control group, and at least 512.
    Raises `SandboxError` on a machine that offers no sandbox.
    """

    def __init__(
        self,
        allowed_modules: Collection[str] | None = None,
        timeout: float = _SANDBOX_SECONDS,
        max_memory: float | Literal["auto"] | None = 512,
        **options: Unpack[BuiltInKeywords],
    ) -> None:
        super().__init__(
            SandboxLauncher(), allowed_modules=allowed_modules, timeout=timeout, max_memory=max_memory, **options
        )


class UnsafeLocalCodeExecutor(ManagedExecutor):
    """Runs code with no isolation: it can read and do whatever this process can. Use it only for trusted code."""

    def __init__(
        self,
        working_directory: str | os.PathLike[str] | None = None,
        timeout: float = _LOCAL_SECONDS,
        **options: Unpack[LocalKeywords],
    ) -> None:
        super().__init__(LocalLauncher(), working_directory=working_directory, timeout=timeout, **options)


class ContainerCodeExecutor(ManagedExecutor):
    """Runs each session in its own container, from any local image with Python 3.9 or later.

    `docker_config` takes `memory_limit`, `cpu_limit`, `network_mode` and the keys of the docker SDK's
    `containers.run`. If the image lacks what a kernel needs, this first builds one that has it.
    """

    def __init__(
        self, container_image: str, docker_config: Mapping[str, Any] | None = None, **options: Unpack[ContainerKeywords]
    ) -> None:
        super().__init__(ContainerLauncher(), container_image=container_image, docker_config=docker_config, **options)


class RemoteCodeExecutor(ManagedExecutor):
    """Runs sessions on the server at `url`. The token defaults to the environment variable KERNELEXEC_TOKEN.

    Closing it leaves named sessions on the server until their `ttl`. It connects on its first call.
    """

    def __init__(self, url: str, token: str | None = None, **options: Unpack[RemoteKeywords]) -> None:
        if token is None and not (token := os.environ.get("KERNELEXEC_TOKEN")):
            raise OptionError("A server needs a token: pass token=, or set KERNELEXEC_TOKEN")
        super().__init__(RemoteService(Address.check(url=url, token=token)), **options)

    def tool_definition(
        self, languages: str | Iterable[str] | None = None, **details: Unpack[DefinitionKeywords]
    ) -> ToolDefinition:
        pool = cast("HttpPool", self.manager._handle.pool)
        server = pool.server_info()
        timeout = pool.options.timeout or server.limits.timeout
        limits: DefinitionKeywords = {
            "timeout": timeout,
            "max_memory": server.limits.max_memory,
            "network": server.allowed_hosts or server.network,
            "secrets": server.secrets,
        }
        return super().tool_definition(languages, **limits | details)

    def _longest_timeout(self) -> float:
        return cast("HttpPool", self.manager._handle.pool).server_info().limits.max_timeout


class RayCodeExecutor(ManagedExecutor):
    """Runs each session in the built-in sandbox, on one of a Ray cluster's nodes.

    The cluster is the one at `address`, or else that of the caller's own `ray.init()`, or else the one at RAY_ADDRESS.
    None is ever started. It connects on its first call. Closing it leaves named sessions until their `ttl`.
    """

    def __init__(self, address: str | None = None, **options: Unpack[RayKeywords]) -> None:
        super().__init__(RayService(address), **options)


class E2BCodeExecutor(ManagedExecutor):
    """Runs each session in its own E2B sandbox.

    The key and the URLs default to E2B_API_KEY, E2B_API_URL and E2B_SANDBOX_URL. With no URLs, it uses E2B's service.
    """

    def __init__(
        self,
        api_key: str | None = None,
        *,
        api_url: str | None = None,
        sandbox_url: str | None = None,
        **options: Unpack[E2BKeywords],
    ) -> None:
        super().__init__(E2BService(api_key, api_url, sandbox_url), **options)


class VertexAiCodeExecutor(ManagedExecutor):
    """Runs each session in its own Agent Engine sandbox, under one engine that is made on first use.

    `credentials` and `http_options` go to Google's client, which otherwise uses the default credentials.
    """

    def __init__(
        self,
        project_id: str,
        location: str = "us-central1",
        *,
        credentials: Any = None,
        http_options: Any = None,
        **options: Unpack[VertexKeywords],
    ) -> None:
        super().__init__(VertexService(project_id, location, credentials, http_options), **options)

    def _longest_timeout(self) -> float:
        return LONGEST_CELL


def _in_containers(container_image: str | None = None, **options: Any) -> ContainerCodeExecutor:
    if container_image is None:
        container_image = os.environ.get("KERNELEXEC_IMAGE", "").strip() or DEFAULT_IMAGE
    return ContainerCodeExecutor(container_image, **options)


def _on_vertex(**options: Any) -> VertexAiCodeExecutor:
    for name, variable in (("project_id", "GOOGLE_CLOUD_PROJECT"), ("location", "GOOGLE_CLOUD_LOCATION")):
        if value := os.environ.get(variable, "").strip():
            options.setdefault(name, value)
    if "project_id" not in options:
        raise OptionError("Vertex AI needs a project: set GOOGLE_CLOUD_PROJECT")
    return VertexAiCodeExecutor(**options)


def _on_a_server(url: str | None = None, **options: Any) -> RemoteCodeExecutor:
    if url is None and not (url := os.environ.get("KERNELEXEC_URL")):
        raise OptionError("A remote executor needs the server's address: set KERNELEXEC_URL")
    return RemoteCodeExecutor(url, **options)


EXECUTORS: dict[str, Callable[..., BaseCodeExecutor]] = {
    "builtin": BuiltInCodeExecutor,
    "docker": _in_containers,
    "e2b": E2BCodeExecutor,
    "local": UnsafeLocalCodeExecutor,
    "ray": RayCodeExecutor,
    "remote": _on_a_server,
    "vertex": _on_vertex,
}
ON_THIS_MACHINE = ("builtin", "docker", "local")
"""Every subcommand offers these executors, since its folders, limits and saved sessions are this machine's."""


def open_by_name(name: str, **options: Any) -> BaseCodeExecutor:
    """Returns an executor. A sandbox whose memory is ours to limit has `max_memory="auto"`, unless told otherwise."""
    config = options.get("docker_config")
    is_capped = isinstance(config, Mapping) and (config.get("memory_limit") or config.get("mem_limit"))
    if name in ("builtin", "docker", "ray") and not is_capped:
        options.setdefault("max_memory", "auto")
    return EXECUTORS[name](**options)


def executor_from_env(**options: Unpack[ExecutorKeywords]) -> BaseCodeExecutor:
    """Returns the executor that the environment variable SANDBOX_ENV names: the built-in sandbox unless it is set.

    The built-in sandbox, containers and Ray get `max_memory="auto"`, unless it is given.
    """
    given = os.environ.get("SANDBOX_ENV", "")
    name = given.strip().lower() or DEFAULT
    if name not in EXECUTORS:
        raise OptionError(f"Unknown SANDBOX_ENV {given!r}. The choices are: {', '.join(EXECUTORS)}")
    return open_by_name(name, **options)
