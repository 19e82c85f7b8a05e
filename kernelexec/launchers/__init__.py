"""Where and how kernels are started."""

from kernelexec.launchers.base import Launcher
from kernelexec.launchers.local import LocalLauncher

__all__ = ["Launcher", "LocalLauncher"]
