"""What sandboxes and containers have in common: which host paths cells may see, and where."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelexec.errors import OptionError
from kernelexec.options import Options
from kernelexec.platforms.folders import Scratch
from kernelexec.platforms.sandbox_options import Mount
from kernelexec.platforms.template import ENTRY_POINT

# These paths are the same in every kernel that has its own, so that paths in saved variables stay valid.
INSIDE = {
    "workspace": "/workspace",
    "tmp": "/tmp",
    "home": "/tmp/home",
    "shm": "/dev/shm",
    "exchange": "/run/kernelexec/exchange",
    "packages": "/run/kernelexec/packages",
    "loading": "/run/kernelexec/loading",
    "network": "/run/kernelexec/network",
    "bytecode": "/run/kernelexec/bytecode",
    "shared_packages": "/run/kernelexec/shared-packages",
}
TEMPORARY_MODE = 0o755
"""Careful programs refuse a temporary folder that its group can write, as it could under Ubuntu's umask."""
STAND_IN_PREFIX = ".kernelexec-run-"
"""A working directory with such a name stands in for the folder above it. Under namespaces it takes that path."""
_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr")


class Bind(NamedTuple):
    """A mount, with the links in its path resolved."""

    source: Path
    target: Path
    writable: bool


def original_of(directory: Path) -> Path:
    """Returns the folder for which a working directory stands in, or else the directory itself."""
    return directory.parent if directory.name.startswith(STAND_IN_PREFIX) else directory


def check_targets(mounts: Sequence[Mount], python: str, directory: Path | None) -> None:
    """Raises `OptionError` if a mount's `target` would hide something that a kernel needs, or another mount."""
    needed = [*_SYSTEM_FOLDERS, *(path for path in INSIDE.values() if path != INSIDE["tmp"])]
    needed += map(str, filter(None, [Path(python).parent.parent, sys.base_prefix, ENTRY_POINT.parent, directory]))
    for index, mount in enumerate(mounts):
        others = [each._inside for each in (*mounts[:index], *mounts[index + 1 :])]
        for other in [*map(Path, needed), *others] if mount._inside != mount.path else ():
            if other != Path("/") and (other.is_relative_to(mount._inside) or mount._inside.is_relative_to(other)):
                raise OptionError(
                    f"A mount cannot be at {mount.target}, which overlaps {other}. Use a path like /data."
                )


def check_exposable(path: Path, options: Options, scratch: Scratch) -> None:
    real = path.resolve()
    if real.is_relative_to("/proc") or real in (Path("/"), Path("/dev")):
        raise OptionError(f"{path} cannot be exposed to a sandbox: name the folders that the code needs")
    for private in (scratch.parent, *(each.resolve() for each in [options.state_folder] if each)):
        if private.is_relative_to(real):
            raise OptionError(f"{path} cannot be exposed to a sandbox: it holds other sessions' files in {private}")


def host_code_in(folder: Path, interpreters: Iterable[str] = ()) -> list[Path]:
    """Returns the interpreters and packages beneath `folder` that run outside the sandbox."""
    packages = (Path(__file__).parents[1], ENTRY_POINT.parent)
    prefixes = (Path(sys.prefix), *(Path(python).parent.parent for python in interpreters))
    places = {
        path.resolve() for path in (*packages, *(prefix / name for prefix in prefixes for name in ("bin", "lib")))
    }
    return sorted(path for path in places if path.is_relative_to(folder.resolve()) and path.exists())
