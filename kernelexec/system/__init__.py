"""The host's calls that differ between operating systems. `native` is this one's module."""

import sys

if sys.platform == "linux":
    from kernelexec.system import linux as native
else:
    from kernelexec.system import portable as native

__all__ = ["native"]
