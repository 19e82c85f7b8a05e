"""Where and how kernels are started."""

from kernelexec.platforms.base import Launcher
from kernelexec.platforms.container import ContainerLauncher
from kernelexec.platforms.forking import LocalLauncher
from kernelexec.platforms.sandbox import SandboxLauncher
from kernelexec.platforms.sandbox_options import Mount, Share

__all__ = ["ContainerLauncher", "Launcher", "LocalLauncher", "Mount", "SandboxLauncher", "Share"]
