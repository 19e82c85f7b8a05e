"""Kernels with the host's own rights."""

import os

from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.launchers.base import Launcher, Provisioner
from kernelexec.kernel.launchers.forking import KERNEL_DEFAULTS, ForkingProvisioner
from kernelexec.kernel.launchers.scratch import Scratch
from kernelexec.kernel.launchers.site import Site
from kernelexec.options import Options
from kernelexec_kernel.wire import Message


class LocalLauncher(Launcher):
    """Runs kernels with no isolation. They inherit the host's environment."""

    def _provision(self, options: Options, scratch: Scratch) -> Provisioner:
        return _LocalProvisioner(options, scratch)


class _LocalProvisioner(ForkingProvisioner):
    isolation = "none"

    def _environment(self) -> dict[str, str]:
        env = {**os.environ, **KERNEL_DEFAULTS}
        # Libraries, ipykernel among them, behave differently when they see this.
        env.pop("PYTEST_CURRENT_TEST", None)
        # So that `!python` and `!pip` mean the kernel's own.
        scripts, search_path = os.path.dirname(self.python), env.get("PATH", os.defpath)
        if search_path.partition(os.pathsep)[0] != scripts:
            env["PATH"] = scripts + os.pathsep + search_path
        return env | (self._options.env or {})

    def _settings(self, kernel: Kernel, site: Site) -> Message:
        workspace = site.workspace
        return {
            "env": self._environment() | {"PWD": str(workspace)},
            "workspace": str(workspace),
            "packages": str(site.packages),
        }
