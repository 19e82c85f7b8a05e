"""A session's temporary files.

A temporary folder is one kernel's own: its path has to be short enough for sockets, and no link that a cell left may be
in it while the next sandbox is built. So its files are moved from one kernel to the next.
"""

import os
from pathlib import Path

from kernelexec.background import offload
from kernelexec.errors import KernelExecError
from kernelexec.kernel.connection import Kernel
from kernelexec.platforms.folders import Layout
from kernelexec.session.files import IN_EVERY_KERNEL, SessionFiles
from kernelexec.state.files import copy_folder
from kernelexec.workspace import Strays, remove_tree
from kernelexec.workspace.folder import MAX_LISTED_ENTRIES
from kernelexec.workspace.scan import scan


async def keep(kernel: Kernel, layout: Layout) -> None:
    """Moves the files of a kernel that has ended to the session's folder."""
    if _has_files(folder := layout.temporary_of(kernel.folder)):
        await offload(_move_folder, folder, layout.temporary)


async def hand_over(files: SessionFiles, kernel: Kernel) -> None:
    """Gives a new kernel the temporary files of the session's last one."""
    layout, folder = files.layout, files.layout.temporary_of(kernel.folder)
    found = scan(str(folder), MAX_LISTED_ENTRIES, skip_clutter=False, ignored=IN_EVERY_KERNEL)
    files.sandbox_paths = frozenset((*found.files, *found.modes, *os.listdir(folder)))
    files.strays = Strays(folder, layout.home)
    if layout.temporary.exists():
        try:
            await offload(_move_in, layout.temporary, folder)
        except (OSError, KernelExecError) as error:
            kernel.activity.add_notice(f"The files in the temporary folder could not be restored: {error}", "files")
    if not files.strays.is_untouched:
        await offload(files.strays.find_new)  # The model has been told of these.


def _has_files(folder: Path) -> bool:
    """Tells whether a temporary folder holds anything that cells have put there."""
    try:
        return not folder.is_symlink() and not IN_EVERY_KERNEL.issuperset(os.listdir(folder))
    except OSError:
        return False


def _move_folder(source: Path, target: Path) -> None:
    """Moves a folder to a place that only the host can reach."""
    remove_tree(target)
    try:
        source.rename(target)
    except OSError:  # They are on different file systems.
        copy_folder(source, target)
        remove_tree(source)


def _move_in(kept: Path, folder: Path) -> None:
    """Moves the files in `kept` into the temporary folder of a kernel that has run no cell yet."""
    arrived = folder.with_name("arrived")
    _move_folder(kept, arrived)
    _merge(arrived, folder)
    remove_tree(arrived)


def _merge(source: Path, target: Path) -> None:
    """Moves files into a folder. What is already there is the sandbox's own, such as the path to a mount, and stays."""
    for name in os.listdir(source):
        if not os.path.lexists(target / name):
            (source / name).rename(target / name)
        elif all(each.is_dir() and not each.is_symlink() for each in (source / name, target / name)):
            _merge(source / name, target / name)
