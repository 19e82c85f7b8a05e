"""Takes from kernelexec what macOS lacks. `scripts/without-linux` has every Python import this as it starts.

Other libraries, such as psutil and nono, still see Linux, since that is what they have to work with.
"""

import fcntl
import os
import re
import resource
import select
import signal
import socket
import sys
import time

LINUX_ONLY = {
    os: "O_PATH O_TMPFILE copy_file_range eventfd getxattr listxattr memfd_create pidfd_open pipe2 posix_fadvise "
    "posix_fallocate sched_getaffinity sched_setaffinity setxattr splice fdatasync waitid",
    fcntl: "F_ADD_SEALS F_GETPIPE_SZ F_SETPIPE_SZ",
    resource: "prlimit",
    select: "POLLRDHUP epoll",
    signal: "SIGRTMIN SIGRTMAX pidfd_send_signal sigtimedwait sigwaitinfo",
    socket: "AF_NETLINK MSG_CMSG_CLOEXEC SO_PEERCRED TCP_USER_TIMEOUT",
    time: "CLOCK_BOOTTIME",
}
_OURS = re.compile(r"kernelexec(_kernel)?(\.|$)")


def _is_asked_by_us():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("pathlib", "genericpath")):
        frame = frame.f_back
    return bool(_OURS.match(frame.f_globals.get("__name__") or ""))


class _Platform(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == ("darwin" if _is_asked_by_us() else "linux")

    def __ne__(self, other):
        return other != ("darwin" if _is_asked_by_us() else "linux")

    def __reduce__(self):
        return str, ("linux",)


def _hide(module, names):
    hidden = {name: vars(module).pop(name) for name in names.split() if name in vars(module)}

    def find(name):
        if name not in hidden or _is_asked_by_us():
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return hidden[name]

    module.__getattr__ = find


def _is_in_proc(path):
    return isinstance(path, (str, os.PathLike)) and str(path).startswith("/proc/")


def _refuse_proc(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and _is_in_proc(arguments[0]) and _is_asked_by_us():
        raise FileNotFoundError(arguments[0])


def _without_proc(check):
    return lambda path: check(path) and not (_is_in_proc(path) and _is_asked_by_us())


for _module, _names in LINUX_ONLY.items():
    _hide(_module, _names)
_Platform.__name__ = "str"  # pytest-xdist sends the platform between processes, and goes by the name of its type.
sys.platform = _Platform(sys.platform)
sys.addaudithook(_refuse_proc)
os.path.exists, os.path.isdir = _without_proc(os.path.exists), _without_proc(os.path.isdir)
