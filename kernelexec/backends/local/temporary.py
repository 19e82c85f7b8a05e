"""Carries a sandbox's temporary files from one kernel to the next.

The folder itself is the kernel's: its path has to be short enough for sockets, and no link that a cell left may be in
it while the next sandbox is built.
"""

import os
from pathlib import Path

from kernelexec.workspace import copy_tree, remove_tree

MAX_COPIED_BYTES = 8 * 2**30
_IN_EVERY_KERNEL = {"home", ".matplotlib"}


def has_files(folder: Path) -> bool:
    """Tells whether a temporary folder holds anything that cells have put there."""
    try:
        return not folder.is_symlink() and not _IN_EVERY_KERNEL.issuperset(os.listdir(folder))
    except OSError:
        return False


def move(source: Path, target: Path) -> None:
    """Moves a folder to a place that only the host can reach."""
    remove_tree(target)
    try:
        source.rename(target)
    except OSError:  # They are on different file systems.
        target.mkdir()
        copy_tree(source, target, MAX_COPIED_BYTES)
        remove_tree(source)


def hand_over(kept: Path, folder: Path) -> None:
    """Moves the files in `kept` into the temporary folder of a kernel that has run no cell yet."""
    arrived = folder.with_name("arrived")
    move(kept, arrived)
    _merge(arrived, folder)
    remove_tree(arrived)


def _merge(source: Path, target: Path) -> None:
    """What the target already has is the sandbox's own, such as the folders that lead to a mount."""
    for name in os.listdir(source):
        if not os.path.lexists(target / name):
            (source / name).rename(target / name)
        elif all(each.is_dir() and not each.is_symlink() for each in (source / name, target / name)):
            _merge(source / name, target / name)
