"""The `--state-dir` of `run` and `sessions`, and the store that it names."""

import argparse
import contextlib
import os
from pathlib import Path

from kernelexec.backends.local.storage import Store
from kernelexec.backends.local.storage.manifest import Manifest
from kernelexec.errors import OptionError, StateError

_VARIABLE = "KERNELEXEC_STATE_DIR"


def add_to(parser: argparse.ArgumentParser) -> None:
    text = f"where sessions are saved (default: ${_VARIABLE}, or ~/.local/state/kernelexec)"
    parser.add_argument("--state-dir", metavar="DIR", default=argparse.SUPPRESS, help=text)


def open_store(arguments: argparse.Namespace) -> Store:
    state_home = os.environ.get("XDG_STATE_HOME", "")
    default = os.path.join(state_home if os.path.isabs(state_home) else "~/.local/state", "kernelexec")
    path = os.path.expanduser(getattr(arguments, "state_dir", os.environ.get(_VARIABLE) or default))
    if not path or (os.path.lexists(path) and not os.path.isdir(path)):
        raise OptionError(f"The state directory {path!r} is not a directory")
    return Store(Path(path))


def read_manifest(folder: Path) -> Manifest | None:
    """None also for a damaged one, which opening the session then explains."""
    with contextlib.suppress(StateError):
        return Manifest.read(folder)
    return None
