"""Which system calls a sandboxed kernel may make."""

from __future__ import annotations

import errno
import os
import resource
import socket
import stat

from kernelexec_kernel.sandbox import namespaces as ns
from kernelexec_kernel.sandbox import supervisor
from kernelexec_kernel.sandbox.seccomp import ALLOW, SUPERVISE, Argument, CallRule, fail

_DENY = fail(errno.EPERM)
_ABSENT = fail(errno.ENOSYS)  # Makes libraries fall back to an older way.

_CHANGE_THE_SANDBOX = (
    "chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount name_to_handle_at open_by_handle_at "
    "open_tree pivot_root setns umount2 unshare"
)
_REACH_INTO_PROCESSES = (
    "kcmp migrate_pages move_pages pidfd_getfd process_madvise process_vm_readv process_vm_writev ptrace"
)
_RUN_THE_MACHINE = (
    "acct adjtimex clock_adjtime clock_settime delete_module finit_module init_module ioperm iopl kexec_file_load "
    "kexec_load quotactl quotactl_fd reboot settimeofday swapoff swapon syslog"
)
_OFTEN_EXPLOITED = "add_key bpf fanotify_init keyctl modify_ldt perf_event_open request_key userfaultfd"
# These take arguments that a filter cannot see.
_HIDE_THEIR_ARGUMENTS = "clone3 io_uring_enter io_uring_register io_uring_setup openat2"
# Memory that belongs to no process cannot be counted, and without an IPC namespace these are the host's.
_UNCOUNTED_MEMORY = (
    "memfd_create memfd_secret mq_open mq_unlink msgctl msgget msgrcv msgsnd semctl semget semop semtimedop "
    "shmat shmctl shmget"
)
# Outside the sandbox, a set-user-ID program in a shared folder would give the host's rights to whoever ran it.
_MODE_POSITIONS = {
    **dict.fromkeys(("chmod", "creat", "fchmod", "mknod"), 1),
    **dict.fromkeys(("fchmodat", "fchmodat2", "mknodat", "open"), 2),
    "openat": 3,
}
_TERMINAL_INPUT = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX

# Landlock guards the contents of files, but not what is known about them.
_OLD_WAYS_TO_CHANGE_TIMES = "futimesat utime utimes"
_EXTENDED_ATTRIBUTES = (
    "fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr lsetxattr removexattr setxattr"
)
# FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR, FS_IOC_SETVERSION, FS_IOC_ENABLE_VERITY
_SET_FILE_FLAGS = (0x40086602, 0x401C5820, 0x40087602, 0x40806685)
# FIOSETOWN, SIOCSPGRP; F_SETOWN, F_SETOWN_EX: each has signals sent to any process.
_SET_OWNER_IOCTLS, _SET_OWNER_FCNTLS = (0x8901, 0x8902), (8, 15)
_SOCKET_TYPE_MASK = 0xF
_AF_NETLINK, _NETLINK_ROUTE = 16, 0


def rules(*, internet_sockets: bool, unix_sockets: bool) -> list[CallRule]:
    denied = f"{_CHANGE_THE_SANDBOX} {_REACH_INTO_PROCESSES} {_RUN_THE_MACHINE} {_OFTEN_EXPLOITED}"
    return [
        *_each(denied, _DENY),
        *_each(f"{_HIDE_THEIR_ARGUMENTS} {_UNCOUNTED_MEMORY}", _ABSENT),
        CallRule("clone", ALLOW, (Argument(0, 0, ns.ALL),)),
        CallRule("clone", _DENY),
        *(CallRule("ioctl", _DENY, (Argument(1, request),)) for request in _TERMINAL_INPUT),
        *(CallRule(call, _DENY, (Argument(at, stat.S_ISUID, stat.S_ISUID),)) for call, at in _MODE_POSITIONS.items()),
        *_socket_rules(internet_sockets, unix_sockets),
    ]


def rules_for_branching() -> list[CallRule]:
    """Returns the rules that let a copy of a snapshot enter a nested sandbox, and that give cells nothing.

    `setns` takes several namespaces only with a pidfd, and no cell can open that of another sandbox's process.
    """
    only_reads = (Argument(2, 0), Argument(2, 0, is_upper_half=True))
    return [
        *(CallRule("setns", ALLOW, (Argument(1, kinds),)) for kinds in (ns.ALL, ns.ALL_BUT_NETWORK)),
        CallRule("pidfd_open", _ABSENT),
        CallRule("prlimit64", ALLOW, only_reads),
        CallRule("prlimit64", _DENY, (Argument(1, resource.RLIMIT_NPROC),)),
        CallRule("setrlimit", _DENY, (Argument(0, resource.RLIMIT_NPROC),)),
    ]


def rules_without_namespaces() -> list[CallRule]:
    """Returns the rules for what Landlock leaves open on the host's files and processes."""
    return [
        *_each(f"{_OLD_WAYS_TO_CHANGE_TIMES} ioprio_set", _DENY),
        *_each(_EXTENDED_ATTRIBUTES, fail(errno.ENOTSUP)),
        *_each("fchmodat2 inotify_add_watch pidfd_open pidfd_send_signal", _ABSENT),
        *(CallRule("ioctl", _DENY, (Argument(1, request),)) for request in (*_SET_FILE_FLAGS, *_SET_OWNER_IOCTLS)),
        *(CallRule("fcntl", _DENY, (Argument(1, command),)) for command in _SET_OWNER_FCNTLS),
        CallRule("setpriority", ALLOW, (Argument(0, 0), Argument(1, 0))),
        CallRule("setpriority", _DENY),
        *(CallRule(call, ALLOW, (Argument(0, 0),)) for call in supervisor.ON_A_PROCESS),  # 0 is the caller itself.
        *(CallRule(call, SUPERVISE) for call in (*supervisor.ON_A_PROCESS, *supervisor.ON_A_FILE)),
        *(CallRule(call, SUPERVISE, (Argument(at, os.W_OK, os.W_OK),)) for call, at in supervisor.ACCESS_MODES.items()),
    ]


def supervised_unix_sockets() -> list[CallRule]:
    """Returns rules for a Landlock that cannot limit Unix sockets. They allow only streams, and supervise two calls."""
    stream = (Argument(0, socket.AF_UNIX), Argument(1, socket.SOCK_STREAM, _SOCKET_TYPE_MASK))
    return [CallRule("socket", ALLOW, stream), *(CallRule(call, SUPERVISE) for call in supervisor.ON_A_SOCKET)]


def _socket_rules(internet: bool, unix: bool) -> list[CallRule]:
    allowed: list[tuple[Argument, ...]] = [(Argument(0, socket.AF_UNIX),)] if unix else []
    if internet:
        allowed += [(Argument(0, socket.AF_INET),), (Argument(0, socket.AF_INET6),)]
        allowed += [(Argument(0, _AF_NETLINK), Argument(2, _NETLINK_ROUTE))]
    # Unlike the other kinds, one of a pair of datagram sockets can send to any address.
    kinds = [socket.SOCK_STREAM, socket.SOCK_SEQPACKET, *([socket.SOCK_DGRAM] if unix else [])]
    return [
        *(CallRule("socket", ALLOW, conditions) for conditions in allowed),
        *(
            CallRule("socketpair", ALLOW, (Argument(0, socket.AF_UNIX), Argument(1, kind, _SOCKET_TYPE_MASK)))
            for kind in kinds
        ),
        # ZeroMQ aborts on most other errors when it lists the interfaces.
        CallRule("socket", fail(errno.EOPNOTSUPP), (Argument(0, _AF_NETLINK),)),
        *_each("socket socketpair", _DENY),
    ]


def _each(calls: str, action: int) -> list[CallRule]:
    return [CallRule(call, action) for call in calls.split()]
