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
import subprocess
import termios
from collections.abc import Callable
from typing import Optional

from kernelexec_kernel import processes
from kernelexec_kernel.front.output import LARGEST_PIPE
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.platforms import system
from kernelexec_kernel.wire import READ_BYTES, Message
from kernelexec_kernel.workers import search_paths

Confine = Optional[Callable[[], None]]
"""This is what a new child of the front has to do before it runs anything, if there is something."""

_END_OF_INPUT = b"\x04"  # Ctrl-D


class Commands:
    """The commands of one kernel. Each leads a process session, by which its descendants are known."""

    def __init__(
        self, reactor: Reactor, send: Callable[[list[Message]], None], settings: Message, confine: Confine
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

        env, folder = dict(os.environ), os.path.join(self._settings["workspace"], request["cwd"])
        search_paths.extend(self._settings, env)
        start = functools.partial(_start_program, request, folder, env, self._confine)
        try:
            command = self._running[request["number"]] = _RunningCommand(request, self._reactor, tell, start)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            if isinstance(error, OSError) and error.filename == folder:
                tell("failed", reason=f"The command cannot run in {request['cwd']!r:.300}: {error.strerror}")
            else:
                tell("failed", reason=f"No process could be started: {error}")
        else:
            self._sessions.add(command.pid)


class _RunningCommand:
    def __init__(
        self, request: Message, reactor: Reactor, tell: Callable[..., None], start: Callable[[list[int]], int]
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

            if self._has_terminal:
                master, slave = open_pair(*os.openpty())
                _set_size(master, 24, 80)
                self._outputs, standard, stdin = {"stdout": master}, [slave] * 3, os.dup(master)
                ours.callback(os.close, stdin)
            else:
                pairs = [open_pair(*reversed(os.pipe())), open_pair(*os.pipe()), open_pair(*os.pipe())]
                (stdin, stdout, stderr), standard = (own for own, _ in pairs), [other for _, other in pairs]
                self._outputs = {"stdout": stdout, "stderr": stderr}
            self.pid = start(standard)
            ours.pop_all()
        self._input: int | None = stdin
        tell("started", value=self.pid)
        self._watch_outputs()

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
        for name in list(self._outputs):
            budget = LARGEST_PIPE
            while budget > 0 and (count := self._read(name)):
                budget -= count
        self._close_input()
        self._tell("exited", value=exit_code)
        self._room, self._credit = dict.fromkeys(self._room, -1), 1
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


def _start_program(request: Message, folder: str, env: dict[str, str], confine: Confine, standard: list[int]) -> int:
    """Returns a new command's pid, once its program runs."""

    def prepare() -> None:
        if request["pty"]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if confine:
            confine()

    def fail(error: OSError) -> None:
        os.write(standard[2], os.fsencode(f"{arguments[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)

    command = request["command"]
    arguments = (
        [shutil.which("bash", path=env.get("PATH")) or "/bin/sh", "-c", command]
        if isinstance(command, str)
        else command
    )
    terminal = {"TERM": "xterm-256color"} if request["pty"] else {}
    try:
        process = subprocess.Popen(
            arguments,
            stdin=standard[0],
            stdout=standard[1],
            stderr=standard[2],
            cwd=folder,
            env={**env, **terminal, "PWD": os.path.realpath(folder), **request["env"]},
            start_new_session=True,
            # Without one, Python need not copy the front, which is as large as its template.
            preexec_fn=prepare if confine or request["pty"] else None,
        )
    except OSError as error:
        if error.filename != arguments[0]:
            raise
        return processes.spawn(functools.partial(fail, error))  # A shell answers in the same way.
    process.returncode = 0  # The front reaps its children itself.
    system.note_child(process.pid)
    return process.pid
