"""Decides, from outside a Landlock sandbox, on calls that name a process or socket or set a file's attributes.

Neither Landlock nor a filter can tell the session's processes and files from the host's for these, and ordinary
code needs them: `Popen.kill`, `shutil.copy`, `chmod +x`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import socket
import struct
from collections.abc import Iterator, Sequence

from kernelexec_kernel import processes
from kernelexec_kernel.platforms.linux import proc, syscalls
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
"""The first argument of each of these calls is a process."""
ON_A_FILE = ("chmod", "fchmod", "fchmodat", "utimensat", "chown", "fchown", "fchownat", "lchown")
ACCESS_MODES = {"access": 1, "faccessat": 2, "faccessat2": 2}
"""These calls ask whether a file may be used. Each has the position of the argument that says how."""
ON_A_SOCKET = ("connect", "listen")

_RECEIVE, _ANSWER, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_AT_THIS_NUMBER = 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_GO_AHEAD = 1
_AT_CWD, _AT_NO_FOLLOW = -100, 0x100
_LONGEST_PATH = 4096
_LONGEST_ADDRESS = 110
_UNIX_FAMILY = struct.pack("H", socket.AF_UNIX)
_CONNECT_SECONDS = 0.5


class Supervisor:
    def __init__(self, listener: int, front: int, writable: Sequence[str]) -> None:
        self.listener = listener
        self._front = front
        self._writable = writable
        self._names = {syscalls.number(name): name for name in (*ON_A_PROCESS, *ON_A_FILE, *ON_A_SOCKET, *ACCESS_MODES)}
        signal.signal(signal.SIGALRM, lambda *_: None)

    def answer(self) -> None:
        notification = bytearray(_NOTIFICATION.size)
        with contextlib.suppress(OSError):  # The caller was interrupted or has died.
            fcntl.ioctl(self.listener, _RECEIVE, notification)
            identity, caller, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            name, error, may_go_ahead = self._names[number], 0, False
            try:
                if name in ON_A_PROCESS:
                    self._check_process(_int(arguments[0]))
                elif name in ACCESS_MODES:
                    self._check_writable(caller, *([_AT_CWD, arguments[0]] if name == "access" else arguments[:2]))
                elif name in ON_A_SOCKET:
                    may_go_ahead = self._use_socket(identity, caller, name, arguments)
                else:
                    # Done here, since the caller could change the path between a check and its own call.
                    self._change_file(caller, name, arguments)
            except (OSError, OverflowError) as failure:
                error = getattr(failure, "errno", None) or errno.EFAULT
            flags = _GO_AHEAD if (may_go_ahead or name in (*ON_A_PROCESS, *ACCESS_MODES)) and not error else 0
            fcntl.ioctl(self.listener, _ANSWER, _RESPONSE.pack(identity, 0, -error, flags))

    def _check_process(self, pid: int) -> None:
        if pid > 0:
            ours = pid != self._front and self._is_below_front(pid)
        else:  # A group has no outsiders in it, as the front leads a session of its own.
            groups = (each.group for each in map(proc.describe, processes.descendants(self._front)) if each)
            ours = -pid not in (1, self._front) and -pid in groups
        if not ours:
            raise OSError(errno.ESRCH, "not a process of this session")

    def _is_below_front(self, pid: int) -> bool:
        while pid > 1 and pid != self._front:
            pid = process.parent if (process := proc.describe(pid)) else 0
        return pid == self._front

    def _check_writable(self, caller: int, start: int, path: int) -> None:
        """Answers `access` truthfully, or a program would choose /tmp and then fail under Landlock.

        This guards nothing.
        """
        if proc.read(f"{caller}/comm") == b"oosplash\n":
            return  # LibreOffice's launcher gives up without /tmp, though it never writes there.
        try:
            file = _open_as(caller, _int(start), _read_path(caller, path), follow=True)
        except OSError:
            return  # The call itself will say why.
        try:
            pinned = f"/proc/self/fd/{file}"
            if (os.path.isdir(pinned) or os.path.isfile(pinned)) and not self._is_writable(pinned):
                raise OSError(errno.EACCES, "not a file of this session")
        finally:
            os.close(file)

    def _is_writable(self, pinned: str) -> bool:
        return any(is_within(os.readlink(pinned), folder) for folder in self._writable)

    def _change_file(self, caller: int, name: str, arguments: list[int]) -> None:
        if name in ("chmod", "chown", "lchown"):
            arguments = [_AT_CWD, *arguments]
        elif name in ("fchmod", "fchown"):
            arguments = [arguments[0], 0, *arguments[1:]]
        start, path, value = arguments[:3]
        flags = {"utimensat": arguments[3], "fchownat": arguments[4], "lchown": _AT_NO_FOLLOW}.get(name, 0)
        with self._own_file(caller, _int(start), _read_path(caller, path), not flags & _AT_NO_FOLLOW) as pinned:
            if "chown" in name:  # Copying tools set the owner that a file has already. No other is allowed.
                status = os.stat(pinned)
                if _int(value) not in (-1, status.st_uid) or _int(arguments[3]) not in (-1, status.st_gid):
                    raise OSError(errno.EPERM, "a file cannot be given away")
            elif name == "utimensat":
                times = _read(caller, value, 32).ljust(32, b"\0") if value else None
                syscalls.call("utimensat", _AT_CWD, pinned.encode(), times, 0)
            else:
                os.chmod(pinned, value & 0o1777)

    def _use_socket(self, identity: int, caller: int, name: str, arguments: list[int]) -> bool:
        """Makes a call that names a socket, or returns True if the caller is to make it.

        Abstract names are refused, since the whole machine shares them.
        """
        number = _int(arguments[0])
        with _descriptor_of(caller, number) as descriptor:
            if name == "listen":
                return _listen(caller, number, descriptor, _int(arguments[1]))
            address = _read(caller, arguments[1], min(arguments[2] & 0xFFFFFFFF, _LONGEST_ADDRESS))
            path = address[2:].partition(b"\0")[0]
            if not path or not address.startswith(_UNIX_FAMILY):
                raise OSError(errno.EPERM, "not a socket's path")
            with self._own_file(caller, _AT_CWD, path, follow=True) as pinned:
                if descriptor is None:
                    self._connect_a_new_socket(identity, caller, number, _UNIX_FAMILY + pinned.encode())
                else:
                    _connect(descriptor, _UNIX_FAMILY + pinned.encode())
        return False

    def _connect_a_new_socket(self, identity: int, caller: int, number: int, address: bytes) -> None:
        """Puts a connected socket in the place of the caller's, which is out of reach."""
        details = proc.read(f"{caller}/fdinfo/{number}").partition(b"flags:")[2].split()
        if not details:
            raise OSError(errno.EBADF, "no such descriptor")
        flags = int(details[0], 8)
        with socket.socket(socket.AF_UNIX) as new:
            new.setblocking(not flags & os.O_NONBLOCK)
            _connect(new.fileno(), address)
            request = struct.pack("QIIII", identity, _AT_THIS_NUMBER, new.fileno(), number, flags & os.O_CLOEXEC)
            fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request)

    @contextlib.contextmanager
    def _own_file(self, caller: int, start: int, path: bytes, follow: bool) -> Iterator[str]:
        """Yields a name for a file that the session may write, which no renaming or link can redirect."""
        file = _open_as(caller, start, path, follow)
        try:
            pinned = f"/proc/self/fd/{file}"
            if not self._is_writable(pinned):
                raise OSError(errno.EPERM, "not a file of this session")
            yield pinned
        finally:
            os.close(file)


@contextlib.contextmanager
def _descriptor_of(caller: int, number: int) -> Iterator[int | None]:
    """Yields a copy of the caller's descriptor, or None where that is refused, as by Docker's default profile."""
    leader = proc.read(f"{caller}/status").partition(b"\nTgid:")[2].split()[:1]
    with contextlib.ExitStack() as stack:
        descriptor = None
        try:
            process = syscalls.call("pidfd_open", int(leader[0]) if leader else -1, 0)
            stack.callback(os.close, process)
            descriptor = syscalls.call("pidfd_getfd", process, number, 0)
            stack.callback(os.close, descriptor)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOSYS):
                raise
        yield descriptor


def _listen(caller: int, number: int, descriptor: int | None, backlog: int) -> bool:
    """Listens on a socket that is bound to a path. Without its `descriptor`, returns True for the caller to do so."""
    if descriptor is None:
        inode = str(os.stat(f"/proc/{caller}/fd/{number}").st_ino).encode()
        rows = (line.split(None, 7) for line in proc.read(f"{caller}/net/unix").split(b"\n"))
        names = [row[7] for row in rows if len(row) == 8 and row[6] == inode]
        if not names or any(name.startswith(b"@") for name in names):
            raise OSError(errno.EPERM, "not bound to a path")
        return True
    with socket.socket(fileno=os.dup(descriptor)) as own:
        if not (bound := own.getsockname()) or not isinstance(bound, str):
            raise OSError(errno.EPERM, "not bound to a path")
        own.listen(backlog)
    return False


def _connect(descriptor: int, address: bytes) -> None:
    # A listener that accepts nothing must not hold up the keeper, which has to notice the host's end.
    signal.setitimer(signal.ITIMER_REAL, _CONNECT_SECONDS, _CONNECT_SECONDS)
    try:
        syscalls.call("connect", descriptor, address, len(address))
    except InterruptedError:
        raise OSError(errno.ETIMEDOUT, "the listener's queue is full") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _open_as(caller: int, start: int, path: bytes, follow: bool) -> int:
    base = os.fsencode(f"/proc/{caller}/cwd" if start == _AT_CWD else f"/proc/{caller}/fd/{start}")
    if path.startswith(b"/proc/self/"):
        path = path.replace(b"self", b"%d" % caller, 1)
    return os.open(os.path.join(base, path) if path else base, os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))


def _read_path(caller: int, address: int) -> bytes:
    return _read(caller, address, _LONGEST_PATH).partition(b"\0")[0]


def _read(caller: int, address: int, size: int) -> bytes:
    if not address:
        return b""
    with open(f"/proc/{caller}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _int(argument: int) -> int:
    return ctypes.c_int(argument).value
