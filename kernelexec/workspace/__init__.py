"""The host's view of a folder in which untrusted code works, possibly at the same moment."""

from kernelexec.workspace.copying import copy_tree
from kernelexec.workspace.folder import MAX_FILE_BYTES, Folder
from kernelexec.workspace.folder_copy import FolderCopy
from kernelexec.workspace.history import FileHistory, Step
from kernelexec.workspace.monitor import Monitor
from kernelexec.workspace.removal import remove_tree
from kernelexec.workspace.tracker import Changes, Diff, Strays, Tracker

__all__ = [
    "MAX_FILE_BYTES",
    "Changes",
    "Diff",
    "FileHistory",
    "Folder",
    "FolderCopy",
    "Monitor",
    "Step",
    "Strays",
    "Tracker",
    "copy_tree",
    "remove_tree",
]
