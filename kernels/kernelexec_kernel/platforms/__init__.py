"""What differs between operating systems. `system` is this one's module, and the choice is made only here."""

import sys

IS_LINUX = sys.platform == "linux"

if sys.platform == "linux":
    from kernelexec_kernel.platforms.linux import system
else:
    from kernelexec_kernel.platforms.portable import system

__all__ = ["IS_LINUX", "system"]
