"""Kernels in Docker or Podman containers. The `docker` SDK is imported only when one is asked for."""

from kernelexec.extras import requiring
from kernelexec.options import Options
from kernelexec.platforms.base import Launcher, Provisioner
from kernelexec.platforms.container.options import ContainerOptions
from kernelexec.platforms.folders import Scratch

__all__ = ["ContainerLauncher"]


class ContainerLauncher(Launcher):
    """Runs each kernel in its own container, from the image that the option `container_image` names."""

    _options = ContainerOptions

    def _provision(self, options: Options, scratch: Scratch) -> Provisioner:
        assert isinstance(options, ContainerOptions)
        with requiring("docker", "docker"):
            from kernelexec.platforms.container.provisioner import ContainerProvisioner
        return ContainerProvisioner(options, scratch)
