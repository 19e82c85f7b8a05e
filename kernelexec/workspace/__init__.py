"""The host's view of a folder in which untrusted code works, possibly at the same moment."""

from kernelexec.workspace.folder import MAX_FILE_BYTES, Folder
from kernelexec.workspace.monitor import Monitor
from kernelexec.workspace.removal import remove_tree
from kernelexec.workspace.tracker import Changes, Diff, Strays, Tracker

__all__ = [
    "MAX_FILE_BYTES",
    "Changes",
    "Diff",
    "Folder",
    "Monitor",
    "Strays",
    "Tracker",
    "remove_tree",
]
