"""Confines a kernel, by namespaces or by Landlock, and with seccomp either way. Any step that fails ends the kernel."""

from kernelexec_kernel.sandbox import nesting
from kernelexec_kernel.sandbox.confinement import Confinement
from kernelexec_kernel.sandbox.supervisor import Supervisor

__all__ = ["Confinement", "Supervisor", "nesting"]
