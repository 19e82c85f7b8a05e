"""Untrusted code, in Docker or Podman."""

from collections.abc import Mapping
from typing import Any

from kernelexec.executors.managed import ManagedExecutor
from kernelexec.launchers import ContainerLauncher


class ContainerCodeExecutor(ManagedExecutor):
    """Runs each session in its own container, from any local image with Python 3.9 or later.

    `docker_config` takes `memory_limit`, `cpu_limit`, `network_mode` and the keys of the docker SDK's
    `containers.run`. If the image lacks what a kernel needs, this first builds one that has it.
    """

    def __init__(self, container_image: str, docker_config: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__(ContainerLauncher(), container_image=container_image, docker_config=docker_config, **options)
