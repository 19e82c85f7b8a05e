"""A small filesystem that only the soak can see, and that it can really fill."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kernelexec.state.store import Store
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox.namespaces import NEW_MOUNTS, NEW_USERS

_MS_RECURSIVE_PRIVATE, _DETACH = 0x44000, 2


class Disk:
    def __init__(self, root: Path) -> None:
        self.temporary = root / "temporary"
        self.store = Store(root / "state")
        self._ballast = root / "ballast"
        self.temporary.mkdir()

    @contextlib.contextmanager
    def filled(self, spare_bytes: int) -> Iterator[None]:
        with self._ballast.open("wb") as ballast:
            size = 0
            while (room := self._free_bytes() - spare_bytes) > 0:
                with contextlib.suppress(OSError):  # A session has just taken some of the room.
                    os.posix_fallocate(ballast.fileno(), size, room)
                    size += room
        try:
            yield
        finally:
            self._ballast.unlink()

    def _free_bytes(self) -> int:
        figures = os.statvfs(self.temporary)
        return figures.f_bavail * figures.f_frsize


@contextlib.contextmanager
def mounted(root: Path, megabytes: int) -> Iterator[Disk]:
    """Moves this process, which must have no threads yet, into a mount namespace of its own."""
    user, group = os.geteuid(), os.getegid()
    syscalls.call("unshare", NEW_MOUNTS | (NEW_USERS if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    syscalls.call("mount", None, b"/", None, _MS_RECURSIVE_PRIVATE, None)
    syscalls.call("mount", b"tmpfs", bytes(root), b"tmpfs", 0, b"size=%dm,mode=700" % megabytes)
    try:
        yield Disk(root)
    finally:
        syscalls.call("umount2", bytes(root), _DETACH)
