"""Programs that the host starts beside the workers. Their bytes cross unchanged, as base64.

The host's messages say what to `do`: start, input, more, resize or signal. The front's name an `event`: started,
failed, stdout, stderr, truncated, written or exited.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import functools
import os
import selectors
import shutil
import signal
import struct
import termios
from collections.abc import Callable

from kernelexec_kernel import processes
from kernelexec_kernel.front.output import LARGEST_PIPE
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.wire import READ_BYTES, Message
from kernelexec_kernel.workers import search_paths

_END_OF_INPUT = b"\x04"  # Ctrl-D
_IGNORED_OR_CAUGHT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ)


class Commands:
    """The commands of one kernel. Each leads a process session, by which its descendants are known."""

    def __init__(
        self, reactor: Reactor, send: Callable[[list[Message]], None], settings: Message, confine: Callable[[], None]
    ) -> None:
        self._reactor = reactor
        self._send = send
        self._settings = settings
        self._confine = confine
        self._running: dict[int, _RunningCommand] = {}
        self._sessions: set[int] = set()

    def obey(self, message: Message) -> None:
        if message["do"] == "start":
            self._start(message)
        elif command := self._running.get(message["number"]):
            command.obey(message)

    def on_exit(self, pid: int, status: int) -> None:
        for number in [number for number, command in self._running.items() if command.pid == pid]:
            self._running.pop(number).finish(processes.exit_code(os.waitstatus_to_exitcode(status)))

    def forget_ended(self) -> None:
        """Forgets the sessions of commands that have ended, since their ids may be used again."""
        self._sessions = {command.pid for command in self._running.values()}

    def owns(self, pid: int) -> bool:
        """Tells whether a process is a command, or was started by one."""
        with contextlib.suppress(OSError):
            return bool(self._sessions) and (pid in self._sessions or os.getsid(pid) in self._sessions)
        return False

    def _start(self, request: Message) -> None:
        def tell(event: str, **fields: object) -> None:
            self._send([{"type": "command", "number": request["number"], "event": event, **fields}])

        def prepare() -> None:
            self._confine()
            search_paths.extend(self._settings)
            os.chdir(os.path.join(self._settings["workspace"], request["cwd"]))

        try:
            command = self._running[request["number"]] = _RunningCommand(request, self._reactor, tell, prepare)
        except OSError as error:
            tell("failed", reason=f"No process could be started: {error}")
        else:
            self._sessions.add(command.pid)


class _RunningCommand:
    def __init__(
        self, request: Message, reactor: Reactor, tell: Callable[..., None], prepare: Callable[[], None]
    ) -> None:
        self._reactor = reactor
        self._tell = tell
        self._has_terminal: bool = request["pty"]
        self._credit: int = request["credit"]
        """The host has room for this many more bytes of output."""
        self._room = dict.fromkeys(("stdout", "stderr"), request["max_output"] or float("inf"))
        self._pending = memoryview(b"")
        self._closes_input = self._is_in_line = False
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def open_pair(own: int, other: int) -> tuple[int, int]:
                ours.callback(os.close, own)
                theirs.callback(os.close, other)
                os.set_blocking(own, False)
                return own, other

            report, reporter = open_pair(*os.pipe())
            if self._has_terminal:
                master, slave = open_pair(*os.openpty())
                _set_size(master, 24, 80)
                self._outputs, standard, stdin = {"stdout": master}, [slave] * 3, os.dup(master)
                ours.callback(os.close, stdin)
            else:
                pairs = [open_pair(*reversed(os.pipe())), open_pair(*os.pipe()), open_pair(*os.pipe())]
                (stdin, stdout, stderr), standard = (own for own, _ in pairs), [other for _, other in pairs]
                self._outputs = {"stdout": stdout, "stderr": stderr}
            self.pid = processes.spawn(lambda: _become_command(request, standard, reporter, prepare))
            ours.pop_all()
        self._report: int | None = report
        self._input: int | None = stdin
        reactor.watch(report, self._read_report)

    def obey(self, message: Message) -> None:
        if message["do"] == "more":
            self._credit += message["credit"]
            self._watch_outputs()
        elif message["do"] == "input":
            data = base64.b64decode(message["data"])
            self._is_in_line = not data.endswith((b"\n", b"\r")) if data else self._is_in_line
            if message["close"] and self._has_terminal:  # Within a line, the first only hands that line over.
                data += _END_OF_INPUT * (2 if self._is_in_line else 1)
                self._is_in_line = False
            self._pending = memoryview(data)
            self._closes_input = message["close"] and not self._has_terminal
            self._write()
        elif message["do"] == "resize" and self._input is not None:
            _set_size(self._input, message["rows"], message["columns"])
        elif message["do"] == "signal":
            family = [self.pid, *processes.in_session(self.pid), *processes.descendants(self.pid)]
            processes.send_signal(dict.fromkeys(family), message["signal"])
            if message["signal"] == signal.SIGKILL:  # The group includes what was forked since it was listed.
                processes.send_signal([-self.pid], signal.SIGKILL)

    def finish(self, exit_code: int) -> None:
        """Sends the last output. What the command's background processes write from now on is discarded."""
        self._read_report()
        for name in list(self._outputs):
            budget = LARGEST_PIPE
            while budget > 0 and (count := self._read(name)):
                budget -= count
        self._close_input()
        self._tell("exited", value=exit_code)
        self._room, self._credit = dict.fromkeys(self._room, -1), 1
        self._watch_outputs()

    def _read_report(self) -> None:
        """Learns whether the program has begun. Until it has, a signal could be lost."""
        if self._report is not None:
            reason = os.read(self._report, READ_BYTES).decode(errors="replace")
            self._close(self._report)
            self._report = None
            self._tell("failed", reason=reason) if reason else self._tell("started", value=self.pid)
            self._watch_outputs()

    def _watch_outputs(self) -> None:
        for name, descriptor in self._outputs.items():
            if self._credit > 0:
                self._reactor.watch(descriptor, functools.partial(self._on_readable, name))
            else:
                self._reactor.forget(descriptor)

    def _on_readable(self, name: str) -> None:
        self._read(name)
        if self._credit <= 0:
            self._watch_outputs()

    def _read(self, name: str) -> int:
        try:
            data = os.read(self._outputs[name], READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # This is how a terminal says that its last user has gone.
            data = b""
        room = self._room[name]
        self._room[name] -= len(data)
        if not data:
            self._close(self._outputs.pop(name))
        elif room > 0:
            kept = data[: int(min(room, len(data)))]
            self._credit -= len(kept)
            self._tell(name, data=base64.b64encode(kept).decode())
        if len(data) > room >= 0:
            self._tell("truncated")
        return len(data)

    def _write(self) -> None:
        try:
            while self._pending and self._input is not None:
                self._pending = self._pending[os.write(self._input, self._pending) :]
        except BlockingIOError:
            assert self._input is not None
            self._reactor.watch(self._input, self._write, selectors.EVENT_WRITE)
            return
        except OSError:
            self._close_input()
        if self._closes_input:
            self._close_input()
        elif self._input is not None:
            self._reactor.forget(self._input)
        self._tell("written", value=int(self._input is not None))

    def _close_input(self) -> None:
        if self._input is not None:
            self._close(self._input)
            self._input = None

    def _close(self, descriptor: int) -> None:
        self._reactor.forget(descriptor)
        os.close(descriptor)


def _set_size(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _become_command(request: Message, standard: list[int], reporter: int, prepare: Callable[[], None]) -> None:
    processes.unwatch_children()
    for number in _IGNORED_OR_CAUGHT:
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    for target, descriptor in enumerate(standard):
        os.dup2(descriptor, target)
    processes.close_descriptors_except([reporter])
    try:
        if request["pty"]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.environ["TERM"] = "xterm-256color"
        prepare()
    except OSError as error:
        os.write(reporter, f"The command cannot run in {request['cwd']!r:.300}: {error.strerror}".encode())
        return
    command = request["command"]
    arguments = [shutil.which("bash") or "/bin/sh", "-c", command] if isinstance(command, str) else command
    try:
        os.execvpe(arguments[0], arguments, {**os.environ, "PWD": os.getcwd(), **request["env"]})
    except OSError as error:  # A shell answers in the same way.
        os.write(2, os.fsencode(f"{arguments[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
