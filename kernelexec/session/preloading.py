"""Imports in spare kernels what a template cannot, and says which sessions have no use for preloaded libraries."""

import logging
import re

from kernelexec.backends.cell import Cell
from kernelexec.errors import OptionError, PackageError
from kernelexec.kernel import requests
from kernelexec.kernel.connection import START_SECONDS, Kernel
from kernelexec.kernel.languages import PYTHON
from kernelexec.session.packages.installer import SharedPackages

_MAY_LEAD_TO_IMPORTS = re.compile(r"import|open\(|^\s*[!%]", re.MULTILINE)
_log = logging.getLogger("kernelexec")


def is_plain(cell: Cell) -> bool:
    """Tells whether a cell is Python that neither imports nor reads data, so that no analysis is likely to follow."""
    has_data = cell.input_files or cell.seeds
    return cell.language.family == PYTHON and not has_data and not _MAY_LEAD_TO_IMPORTS.search(cell.code)


class Preloader:
    """Imports the `preload` modules that no template has, or by default the executor's `packages`.

    Those packages come from an index, so they run only inside a sandbox.
    """

    def __init__(self, modules: list[str], packages: list[str], shared: SharedPackages | None) -> None:
        self._modules = modules
        self._packages = packages
        self._shared = shared
        self._problem: str | None = None

    async def preload(self, kernel: Kernel) -> bool:
        """Returns False if an import has spoilt the kernel. That import is not tried again."""
        if not (self._modules or self._packages):
            return True
        try:
            if self._shared:
                await self._shared.wait()
        except PackageError:  # A session will report it.
            return True
        answer = await kernel.request(requests.Preload(self._modules, self._packages), "python", START_SECONDS)
        if problem := answer.fault:
            if self._modules and kernel.failure != "was closed":
                self._report(f"{', '.join(self._modules)} could not be imported: {problem}")
            self._modules = self._packages = []
            return False
        for name, reason in answer.reply.unloaded.items():
            self._report(f"{name} could not be imported: {reason}")
        self._modules = [name for name in self._modules if name not in answer.reply.unloaded]
        if answer.reply.threaded:
            self._packages = [name for name in self._packages if name != answer.reply.threaded]
            return False
        kernel.guard.count_as_fresh()
        return True

    def require_success(self) -> None:
        """Raises `OptionError` if one of the `preload` modules has failed to import."""
        if self._problem:
            raise OptionError(self._problem)

    def _report(self, problem: str) -> None:
        self._problem = f"Invalid preload: {problem}. Install it for the kernel's interpreter, or leave it out."
        _log.warning("%s", self._problem)
