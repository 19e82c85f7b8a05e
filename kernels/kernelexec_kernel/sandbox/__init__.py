"""Confines a kernel, by namespaces or by Landlock, and with seccomp either way. Any step that fails ends the kernel."""

from kernelexec_kernel.sandbox import nesting
from kernelexec_kernel.sandbox.confinement import Confinement

__all__ = ["Confinement", "nesting"]
