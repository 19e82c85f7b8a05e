"""Where and how kernels are started."""

from kernelexec.kernel.launchers.base import Launcher
from kernelexec.kernel.launchers.container import ContainerLauncher
from kernelexec.kernel.launchers.forking import LocalLauncher
from kernelexec.kernel.launchers.sandbox import SandboxLauncher
from kernelexec.kernel.launchers.sandbox_options import Mount, Share

__all__ = ["ContainerLauncher", "Launcher", "LocalLauncher", "Mount", "SandboxLauncher", "Share"]
