"""Where and how kernels are started."""

from kernelexec.launchers.base import Launcher
from kernelexec.launchers.container import ContainerLauncher
from kernelexec.launchers.local import LocalLauncher
from kernelexec.launchers.sandbox import SandboxLauncher
from kernelexec.launchers.sandbox_options import Mount

__all__ = ["ContainerLauncher", "Launcher", "LocalLauncher", "Mount", "SandboxLauncher"]
