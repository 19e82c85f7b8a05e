"""What an executor offers to code, for the tool's description."""

from kernelexec.models.base import Model


class ExecutionEnvironment(Model):
    libraries: tuple[str, ...] = ()
    """The notable Python libraries that cells can import, and the executor's added packages."""
    programs: tuple[str, ...] = ()
    workspace_path: str | None = None
    """An absolute path at which every session finds its working directory, if there is one."""
    mounts: tuple[tuple[str, bool], ...] = ()
    """The path of each mount, and whether it is writable."""
