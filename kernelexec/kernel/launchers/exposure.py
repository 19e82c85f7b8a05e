"""What sandboxes and containers have in common: which host paths cells may see, and where."""

import sys
from collections.abc import Iterable
from pathlib import Path

from kernelexec.errors import OptionError
from kernelexec.kernel.launchers.folders import Scratch
from kernelexec.kernel.launchers.template import ENTRY_POINT
from kernelexec.options import Options

# These paths are the same in every kernel that has its own, so that paths in saved variables stay valid.
INSIDE = {
    "workspace": "/workspace",
    "tmp": "/tmp",
    "home": "/tmp/home",
    "shm": "/dev/shm",
    "exchange": "/run/kernelexec/exchange",
    "packages": "/run/kernelexec/packages",
    "loading": "/run/kernelexec/loading",
    "bytecode": "/run/kernelexec/bytecode",
    "shared_packages": "/run/kernelexec/shared-packages",
}
_MEGABYTES_PER_JOB = 256


def parallel_jobs(max_memory: float | None) -> dict[str, str]:
    """Returns the variable that keeps `n_jobs=-1` from starting more processes than the memory limit can hold."""
    return {"LOKY_MAX_CPU_COUNT": str(max(1, int(max_memory // _MEGABYTES_PER_JOB)))} if max_memory else {}


def check_exposable(path: Path, options: Options, scratch: Scratch) -> None:
    real = path.resolve()
    if real.is_relative_to("/proc") or real in (Path("/"), Path("/dev")):
        raise OptionError(f"{path} cannot be exposed to a sandbox: name the folders that the code needs")
    for private in (scratch.parent, *(each.resolve() for each in [options.state_dir] if each)):
        if private.is_relative_to(real):
            raise OptionError(f"{path} cannot be exposed to a sandbox: it holds other sessions' files in {private}")


def host_code_in(folder: Path, interpreters: Iterable[str] = ()) -> list[Path]:
    """Returns the interpreters and packages beneath `folder` that run outside the sandbox."""
    packages = (Path(__file__).parents[2], ENTRY_POINT.parent)
    prefixes = (Path(sys.prefix), *(Path(python).parent.parent for python in interpreters))
    places = {
        path.resolve() for path in (*packages, *(prefix / name for prefix in prefixes for name in ("bin", "lib")))
    }
    return sorted(path for path in places if path.is_relative_to(folder.resolve()) and path.exists())
