"""The options that only a sandbox has, and those that one session can have for itself."""

import os
import posixpath
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kernelexec.errors import OptionError
from kernelexec.options import (
    AbsolutePath,
    Arguments,
    LateEnvironment,
    LateMemoryLimit,
    MemoryLimit,
    Network,
    Options,
    PublicArguments,
    Seconds,
    Secrets,
)
from kernelexec.requirements import check_module_names, check_requirements
from kernelexec.workspace import names
from kernelexec.workspace.names import AnyPath


def _check_target(value: object) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.startswith("/") or "\0" in text:
        raise ValueError("it should be an absolute path, such as '/data'")
    return Path("/" + posixpath.normpath(text).lstrip("/"))


_Target = Annotated[Path, BeforeValidator(_check_target)]


class Mount(PublicArguments):
    """A host file or folder that cells see at `target`, or else at the same path."""

    path: AbsolutePath
    """The host's path."""
    writable: bool = False
    """Whether cells may change what is there."""
    target: _Target | None = None
    """The absolute path at which cells see it."""

    if TYPE_CHECKING:  # The fields' types would allow no text for a path.

        def __init__(self, *, path: AnyPath, writable: bool = False, target: AnyPath | None = None) -> None: ...

    @property
    def _inside(self) -> Path:
        return self.target or self.path


class Share(PublicArguments):
    """A folder that a server's operator offers under a name, or a `folder` in it, which cells see at `target`."""

    name: str
    """The name under which the server offers it."""
    folder: str = ""
    """A relative path in it. The default is all of it."""
    target: _Target
    """The absolute path at which cells see it."""
    writable: bool = False
    """Whether cells may change what is there."""

    if TYPE_CHECKING:

        def __init__(self, *, name: str, folder: str = "", target: AnyPath, writable: bool = False) -> None: ...


def _to_mounts(value: object) -> object:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError("it should be a list of paths, or of Mount(path=..., writable=True)")
    return [{"path": each} if isinstance(each, str | os.PathLike) else each for each in value]


class ConfinedOptions(Options):
    """The options that the built-in sandbox shares with containers."""

    timeout: Seconds = 30
    network: Network = False
    allowed_modules: Annotated[list[str], BeforeValidator(check_module_names)] | None = None
    packages: Annotated[list[str], BeforeValidator(partial(check_requirements, wheels_as_text=True))] | None = None
    mounts: Annotated[list[Mount], BeforeValidator(_to_mounts)] | None = None
    max_processes: Annotated[int, Field(ge=1, le=4096)] = 256
    max_open_files: Annotated[int, Field(ge=64)] = 4096
    max_file_size: Annotated[float, Field(ge=1, le=2**30)] = 2048

    @property
    def allowed_network(self) -> bool | list[str]:
        return self.network

    @property
    def max_tasks(self) -> int:
        """Returns the limit on processes and threads together.

        Numerical libraries each start a thread for every core.
        """
        return 4 * self.max_processes + 8 * (os.cpu_count() or 1) + 32

    @model_validator(mode="after")
    def _check_kernel(self) -> Self:
        if self.kernel is not None and (self.packages or self.allowed_modules is not None):
            raise OptionError("allowed_modules and packages need the built-in Python kernel, so leave out kernel=")
        return self

    def model_post_init(self, context: Any) -> None:
        for mount in self.mounts or ():
            if not mount.path.exists():
                raise OptionError(f"Invalid mounts: {mount.path} does not exist")


class SandboxOptions(ConfinedOptions):
    max_memory: MemoryLimit | None = 512
    isolation: Literal["auto", "namespaces", "landlock", "portable"] = "auto"
    max_disk: Annotated[float, Field(ge=1, le=2**30)] = 4096


def _check_cwd(value: Any) -> str:
    names.split(value, names.ANY_ROOT, may_be_directory=True)
    return str(posixpath.normpath(value))


class SessionOptions(Arguments):
    """One session's own options. Mounts, variables and secrets add to the executor's, and the rest replace its."""

    mounts: Annotated[list[Mount | Share], BeforeValidator(_to_mounts), Field(max_length=100)] | None = None
    max_memory: LateMemoryLimit | None = None
    timeout: Seconds | None = None
    env: LateEnvironment | None = None
    network: Network | None = None
    secrets: Secrets | None = None
    cwd: Annotated[str, BeforeValidator(_check_cwd)] | None = None

    def updated(self, other: "SessionOptions") -> Self:
        """Returns these options, with those that `other` gives in their place."""
        return self.model_copy(update={name: value for name, value in other if value is not None})


class KeptOptions(SessionOptions):
    """A session's own options as they stand. They are saved without the `secrets`, but with their names."""

    secret_names: list[str] = Field(default_factory=list)

    def updated(self, other: SessionOptions) -> Self:
        names = self.secret_names if other.secrets is None else sorted(other.secrets)
        return super().updated(other).model_copy(update={"secret_names": names})

    @property
    def of_kernel(self) -> dict[str, object]:
        """Returns the options that a kernel takes when it starts, if they are given."""
        given = {name: value for name, value in self if value or value is False}
        return {name: value for name, value in given.items() if name not in ("timeout", "secrets")}
