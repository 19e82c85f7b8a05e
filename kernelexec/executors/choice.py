"""Choosing an executor by name."""

import os
from collections.abc import Callable
from typing import Any

from kernelexec.errors import OptionError
from kernelexec.executors.base import BaseCodeExecutor
from kernelexec.executors.builtin import BuiltInCodeExecutor
from kernelexec.executors.container import ContainerCodeExecutor
from kernelexec.executors.e2b import E2BCodeExecutor
from kernelexec.executors.local import UnsafeLocalCodeExecutor
from kernelexec.executors.ray import RayCodeExecutor
from kernelexec.executors.remote import RemoteCodeExecutor
from kernelexec.executors.vertex import VertexAiCodeExecutor

DEFAULT = "builtin"
DEFAULT_IMAGE = "python:3.12-slim"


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
"""Those that every subcommand offers: its folders, limits and saved sessions are this machine's."""


def executor_from_env(**options: Any) -> BaseCodeExecutor:
    """The executor that the environment variable SANDBOX_ENV names: the built-in sandbox unless it is set."""
    given = os.environ.get("SANDBOX_ENV", "")
    name = given.strip().lower() or DEFAULT
    if name not in EXECUTORS:
        raise OptionError(f"Unknown SANDBOX_ENV {given!r}. The choices are: {', '.join(EXECUTORS)}")
    return EXECUTORS[name](**options)
