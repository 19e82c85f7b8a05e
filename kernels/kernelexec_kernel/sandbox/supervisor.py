"""Decides, from outside a Landlock sandbox, on the calls that name a process or change a file's mode or times.

Neither Landlock nor a filter can tell the session's processes and files from the host's for these, and ordinary
code needs them: `Popen.kill`, `shutil.copy`, `chmod +x`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Sequence

from kernelexec_kernel import processes, syscalls
from kernelexec_kernel.sandbox.view import is_within

ON_A_PROCESS = (
    "kill",
    "tkill",
    "tgkill",
    "rt_sigqueueinfo",
    "rt_tgsigqueueinfo",
    "prlimit64",
    "sched_setaffinity",
    "sched_setattr",
    "sched_setparam",
    "sched_setscheduler",
)
"""The process is the first argument of each."""
ON_A_FILE = ("chmod", "fchmod", "fchmodat", "utimensat")

_RECEIVE, _ANSWER = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_GO_AHEAD = 1
_AT_CWD, _AT_NO_FOLLOW = -100, 0x100
_LONGEST_PATH = 4096


class Supervisor:
    def __init__(self, listener: int, front: int, writable: Sequence[str]) -> None:
        self.listener = listener
        self._front = front
        self._writable = writable
        self._names = {syscalls.number(name): name for name in (*ON_A_PROCESS, *ON_A_FILE)}

    def answer(self) -> None:
        notification = bytearray(_NOTIFICATION.size)
        with contextlib.suppress(OSError):  # The caller was interrupted or has died.
            fcntl.ioctl(self.listener, _RECEIVE, notification)
            identity, caller, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            name, error = self._names[number], 0
            try:
                if name in ON_A_PROCESS:
                    self._check_process(_int(arguments[0]))
                else:
                    # Done here, since the caller could change the path between a check and its own call.
                    self._change_file(caller, name, arguments)
            except (OSError, OverflowError) as failure:
                error = getattr(failure, "errno", None) or errno.EFAULT
            flags = _GO_AHEAD if name in ON_A_PROCESS and not error else 0
            fcntl.ioctl(self.listener, _ANSWER, _RESPONSE.pack(identity, 0, -error, flags))

    def _check_process(self, pid: int) -> None:
        if pid > 0:
            ours = pid != self._front and self._is_below_front(pid)
        else:  # A group has no outsiders in it, as the front leads a session of its own.
            groups = (_stat_field(each, 2) for each in processes.descendants(self._front))
            ours = -pid not in (1, self._front) and -pid in groups
        if not ours:
            raise OSError(errno.ESRCH, "not a process of this session")

    def _is_below_front(self, pid: int) -> bool:
        while pid > 1 and pid != self._front:
            pid = _stat_field(pid, 1)
        return pid == self._front

    def _change_file(self, caller: int, name: str, arguments: list[int]) -> None:
        if name == "chmod":
            arguments = [_AT_CWD, *arguments]
        elif name == "fchmod":
            arguments = [arguments[0], 0, *arguments[1:]]
        start, path, value, flags = arguments[:4]
        follow = name != "utimensat" or not flags & _AT_NO_FOLLOW
        file = _open_as(caller, _int(start), _read(caller, path, _LONGEST_PATH).partition(b"\0")[0], follow)
        try:
            pinned = f"/proc/self/fd/{file}"
            if not any(is_within(os.readlink(pinned), folder) for folder in self._writable):
                raise OSError(errno.EPERM, "not a file of this session")
            if name == "utimensat":
                times = _read(caller, value, 32).ljust(32, b"\0") if value else None
                syscalls.call("utimensat", _AT_CWD, pinned.encode(), times, 0)
            else:
                os.chmod(pinned, value & 0o1777)
        finally:
            os.close(file)


def _open_as(caller: int, start: int, path: bytes, follow: bool) -> int:
    base = os.fsencode(f"/proc/{caller}/cwd" if start == _AT_CWD else f"/proc/{caller}/fd/{start}")
    if path.startswith(b"/proc/self/"):
        path = path.replace(b"self", b"%d" % caller, 1)
    return os.open(os.path.join(base, path) if path else base, os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))


def _read(caller: int, address: int, size: int) -> bytes:
    if not address:
        return b""
    with open(f"/proc/{caller}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _stat_field(pid: int, index: int) -> int:
    """After the name come the state, the parent and the group."""
    fields = processes.read_proc(f"{pid}/stat").rpartition(b")")[2].split()
    return int(fields[index]) if fields else 0


def _int(argument: int) -> int:
    return ctypes.c_int(argument).value
