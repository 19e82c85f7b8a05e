"""A private world for a kernel: its own users, processes, mounts, IPC and network."""

from __future__ import annotations

import fcntl
import os
import re
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox.view import DEVICES, Exposure, is_within

NEW_MOUNTS, NEW_CGROUP, NEW_HOSTNAME, NEW_IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000

ALL = NEW_MOUNTS | NEW_CGROUP | NEW_HOSTNAME | NEW_IPC | NEW_USERS | NEW_PIDS | NEW_NETWORK
ALL_BUT_NETWORK = ALL & ~NEW_NETWORK
USER, USER_ID = "sandbox", 1000
LINUX_VERSION = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))

_MS_NOSUID_NODEV_NOEXEC, _MS_BIND, _MS_RECURSIVE_PRIVATE = 0xE, 0x1000, 0x44000
_MS_NOSUID_NOEXEC = 0xA
_READ_ONLY, _NO_SETUID, _NO_DEVICES = 1, 2, 4
_AT_CWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_FROM_DESCRIPTOR, _DETACH = 1, 4, 2
_SET_INTERFACE_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49
_RESERVED_PIDS = 300
# What these tell of the host is guarded only by being root's, and a root host's sandbox has root's user id.
_HIDDEN_IN_PROC = (
    "keys",
    "key-users",
    "timer_list",
    "sched_debug",
    "slabinfo",
    "vmallocinfo",
    "pagetypeinfo",
    "kcore",
    "kmsg",
    "kallsyms",
    "kpagecgroup",
    "kpagecount",
    "kpageflags",
    "cmdline",
)
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": "pts/ptmx",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


def enter_users(others: int = 0) -> None:
    """Enters a new user namespace, and `others`. With `NEW_PIDS`, this process's next child is the first of that."""
    if LINUX_VERSION < (5, 14):
        raise OSError("Linux 5.14 or later is needed")
    user, group = os.geteuid(), os.getegid()
    syscalls.call("unshare", NEW_USERS | others)
    map_ids(user, group)


def map_ids(user: int, group: int) -> None:
    """Makes the ids that this process had outside its new user namespace those of the sandbox's user."""
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{USER_ID} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{USER_ID} {group} 1")


def start_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))


def build_world(exposures: Sequence[Exposure], *, network: bool, most_tasks: int, home: str) -> None:
    """Builds the sandbox's file system, in the namespace's first process.

    Only `exposures` are left of the host's files.
    """
    syscalls.call("unshare", NEW_MOUNTS | NEW_IPC | NEW_HOSTNAME | NEW_CGROUP)
    syscalls.call("mount", None, b"/", None, _MS_RECURSIVE_PRIVATE, None)
    socket.sethostname(USER)
    devices = [Exposure(path, path) for path in DEVICES]
    trees = [(each.target, _detached_copy(each)) for each in (*devices, *_anchors(exposures), *exposures)]
    _enter_empty_root(most_tasks)
    _write_own_files(home, network)
    # Only now are targets looked up, so that no link in a workspace can lead a mount outside.
    for target, tree in sorted(trees, key=lambda each: each[0].count("/")):
        _attach(tree, target)


def add_workspace_aliases(workspace: str, aliases: Sequence[str]) -> None:
    """Mounts the workspace again at each alias. A link would not do, since `find` and `ls -l` do not enter one."""
    for alias in aliases:
        existing = next(path for path in (Path(alias), *Path(alias).parents) if os.path.lexists(path))
        if existing != Path(alias) and existing.lstat().st_dev == os.lstat("/").st_dev:  # Never over or in a mount.
            # Recursive, so that what is read-only inside the workspace stays so.
            flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
            _attach(syscalls.call("open_tree", _AT_CWD, os.fsencode(workspace), flags), alias)


def seal_root() -> None:
    """Makes the root and /proc read-only, once everything is mounted."""
    _restrict(_AT_CWD, b"/", 0, _READ_ONLY)
    _restrict(_AT_CWD, b"/proc", _AT_RECURSIVE, _READ_ONLY)


def _anchors(exposures: Sequence[Exposure]) -> set[Exposure]:
    """Returns the writable folders on the way to something read-only.

    As mount points they cannot be renamed, which would let a cell put its own files at the read-only path.
    """
    anchors = set()
    writable = [each.source for each in exposures if each.writable]
    for inner in exposures:
        if inner.writable or not any(is_within(inner.source, source) for source in writable):
            continue
        folder = inner.target
        while (folder := os.path.dirname(folder)).strip("/"):
            around = [each for each in exposures if is_within(folder, each.target)]
            outer = max(around, key=lambda each: len(each.target), default=None)
            if outer and outer.writable and folder != outer.target:
                source = os.path.join(outer.source, os.path.relpath(folder, outer.target))
                if os.path.isdir(source) and os.path.realpath(source) == source:
                    anchors.add(Exposure(source, folder, writable=True))
    return anchors


def _detached_copy(exposure: Exposure) -> int:
    source = exposure.open()
    tree = syscalls.call("open_tree", source, b"", _OPEN_TREE_CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE | os.O_CLOEXEC)
    os.close(source)
    attributes = _NO_SETUID if exposure.writable else _NO_SETUID | _READ_ONLY
    if exposure.source not in DEVICES:
        attributes |= _NO_DEVICES
    _restrict(tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes)
    return tree


def _restrict(descriptor: int, path: bytes, flags: int, attributes: int) -> None:
    change = struct.pack("QQQQ", attributes, 0, 0, 0)
    syscalls.call("mount_setattr", descriptor, path, flags, change, len(change))


def _enter_empty_root(most_tasks: int) -> None:
    syscalls.call("mount", b"tmpfs", b"/tmp", b"tmpfs", _MS_NOSUID_NODEV_NOEXEC, b"mode=755,size=1m")
    os.chdir("/tmp")
    os.mkdir("proc")
    # Allowed only while the host's /proc is still in sight.
    syscalls.call("mount", b"proc", b"proc", b"proc", _MS_NOSUID_NODEV_NOEXEC, None)
    if LINUX_VERSION >= (6, 14):
        # Unlike RLIMIT_NPROC this binds root too. On older kernels it is one setting for the whole machine.
        ceiling = int(Path("proc/sys/kernel/pid_max").read_text())
        Path("proc/sys/kernel/pid_max").write_text(str(min(ceiling, _RESERVED_PIDS + most_tasks)))
    for name in _HIDDEN_IN_PROC:
        if os.path.exists(f"proc/{name}"):
            syscalls.call("mount", b"/dev/null", f"proc/{name}".encode(), None, _MS_BIND, None)
    syscalls.call("pivot_root", b".", b".")
    syscalls.call("umount2", b".", _DETACH)
    os.chdir("/")


def _write_own_files(home: str, network: bool) -> None:
    os.mkdir("/dev")
    os.mkdir("/dev/pts")
    syscalls.call("mount", b"devpts", b"/dev/pts", b"devpts", _MS_NOSUID_NOEXEC, b"ptmxmode=0666,max=64")
    os.mkdir("/etc")
    for link, target in _LINKS.items():
        os.symlink(target, link)
    Path("/etc/passwd").write_text(f"{USER}:x:{USER_ID}:{USER_ID}::{home}:/bin/sh\n")
    Path("/etc/group").write_text(f"{USER}:x:{USER_ID}:\n")
    if not network:
        Path("/etc/hosts").write_text(f"127.0.0.1 localhost {USER}\n::1 localhost\n")
        Path("/etc/nsswitch.conf").write_text("hosts: files dns\n")


def _attach(tree: int, target: str) -> None:
    if not os.path.exists(target):
        is_folder = os.path.isdir(tree)
        os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
        if not is_folder:
            Path(target).touch()
    syscalls.call("move_mount", tree, b"", _AT_CWD, os.fsencode(os.path.realpath(target)), _MOVE_FROM_DESCRIPTOR)
    os.close(tree)
