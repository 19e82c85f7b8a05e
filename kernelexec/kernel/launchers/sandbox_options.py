"""The options that only a sandbox has."""

import os
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kernelexec.errors import OptionError
from kernelexec.options import AbsolutePath, Arguments, Megabytes, Options, Seconds
from kernelexec.requirements import check_module_names, check_requirements


class Mount(Arguments):
    """A host file or folder that cells see at the same path."""

    path: AbsolutePath
    writable: bool = False


def _to_mounts(value: object) -> object:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError("it should be a list of paths, or of Mount(path=..., writable=True)")
    return [{"path": each} if isinstance(each, str | os.PathLike) else each for each in value]


class ConfinedOptions(Options):
    """The options that the built-in sandbox shares with containers."""

    timeout: Seconds = 30
    network: bool = False
    allowed_modules: Annotated[list[str], BeforeValidator(check_module_names)] | None = None
    packages: Annotated[list[str], BeforeValidator(partial(check_requirements, wheels_as_text=True))] | None = None
    mounts: Annotated[list[Mount], BeforeValidator(_to_mounts)] | None = None
    max_processes: Annotated[int, Field(ge=1, le=4096)] = 256
    max_open_files: Annotated[int, Field(ge=64)] = 4096
    max_file_size: Annotated[float, Field(ge=1, le=2**30)] = 2048

    @property
    def max_tasks(self) -> int:
        """Returns the limit on processes and threads together.

        Numerical libraries each start a thread for every core.
        """
        return 4 * self.max_processes + 8 * (os.cpu_count() or 1) + 32

    def model_post_init(self, context: Any) -> None:
        for mount in self.mounts or ():
            if not mount.path.exists():
                raise OptionError(f"Invalid mounts: {mount.path} does not exist")


class SandboxOptions(ConfinedOptions):
    max_memory: Megabytes | None = 512
    isolation: Literal["auto", "namespaces", "landlock"] = "auto"
    max_disk: Annotated[float, Field(ge=1, le=2**30)] = 4096
