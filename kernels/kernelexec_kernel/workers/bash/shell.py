"""One long-lived bash: running steps in it, and stopping them. Its side is `session.sh`."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.wire import READ_BYTES

# After a cell, a writer such as the `tee` in `exec > >(tee log)` gets this long to finish. A job costs that much.
_LINGER_SECONDS = 0.05
_MOST_DRAINING_READS = 16  # Enough for the largest pipe, and a flooding job cannot prolong it.
_SCRIPT = Path(__file__).with_name("session.sh")
_REPEAT_STOP_SECONDS = 0.05
_SYNTAX_ERROR = 2
_COME_BACK = b"{ \\__kx_come_back; } 2>/dev/null; "
# After a low `ulimit -n` this `exec` fails, and bash would leak a descriptor each time.
_KEEP_SOCKET = "[[ /dev/fd/300 -ef /dev/fd/0 ]] || \\exec 300<&0 || \\builtin :"
_PID_IN_JOBS = re.compile(rb"^(?:\[\d+\][+-]?)? +(\d+) ", re.MULTILINE)
_LIMIT = re.compile(r"-(\w)\) (\w+)$", re.MULTILINE)
READ_AT_START = ("BASH_ENV", "ENV", "SHELLOPTS", "BASHOPTS", "POSIXLY_CORRECT")


class ShellRelay:
    def __init__(self, folder: str, script: str) -> None:
        self._folder = folder
        self._routes: dict[int, int] = {}
        # bash starts a message with the path of the file that it is running.
        self._own_paths = re.compile(
            os.fsencode(rf"{re.escape(folder)}/(?=cell \d+: )|{re.escape(script)}: line \d+: ")
        )

    @contextlib.contextmanager
    def pipes(self) -> Iterator[list[str]]:
        """Yields the paths for a cell's stdout and stderr.

        A job that keeps them goes on writing to this cell's pipes.
        """
        paths, ends = [], []
        try:
            for standard, name in enumerate(("stdout", "stderr"), 1):
                path, reader, writer = _make_pipe(f"{self._folder}/{name}")
                self._routes[reader] = os.dup(standard)
                paths.append(path)
                ends.append((reader, writer))  # Without our writer, it could seem finished before bash opens it.
            yield paths
        finally:
            for reader, writer in ends:
                os.close(writer)
                for _ in range(_MOST_DRAINING_READS):
                    if not self._copy(reader):
                        break
            deadline = time.monotonic() + _LINGER_SECONDS
            while any(reader in self._routes for reader, _ in ends) and (left := deadline - time.monotonic()) > 0:
                self.wait([], left)

    def wait(self, descriptors: Sequence[int], seconds: float | None = None) -> list[int]:
        """Copies output until something happens, and returns those of `descriptors` that can be read."""
        poll = select.poll()
        for descriptor in (*descriptors, *self._routes):
            poll.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll(None if seconds is None else seconds * 1000)]
        for reader in self._routes.keys() & ready:
            self._copy(reader)
        return [descriptor for descriptor in descriptors if descriptor in ready]

    def _copy(self, reader: int) -> bool:
        try:
            data = os.read(reader, READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            os.close(self._routes.pop(reader))
            os.close(reader)
            return False
        rest = self._own_paths.sub(b"", data)
        while rest:
            rest = rest[os.write(self._routes[reader], rest) :]
        return True


def _make_pipe(path: str) -> tuple[str, int, int]:
    """Returns a path at which bash can open a new pipe, and both of the pipe's ends."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    try:
        os.mkfifo(path, 0o600)
    except OSError as error:  # Many FUSE file systems have no named pipes.
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        if other_path := system.path_to_descriptor(writer):
            return other_path, reader, writer
        raise OSError(f"bash needs named pipes ({error}). Set TMPDIR to a folder on a local disk") from error
    return path, os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)


class Shell:
    def __init__(self, program: str, exchange: str) -> None:
        self._program = program
        self._folder = tempfile.mkdtemp(prefix="bash-", dir=exchange)  # It is removed with the kernel.
        self.relay = ShellRelay(self._folder, str(_SCRIPT))
        self.interrupts = 0
        self.flags = ""
        """This is the shell's `$-`."""
        self.is_seeded = False
        """This says whether a cell has assigned to `RANDOM`."""
        self._had_jobs = False
        self._woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, self._on_interrupt)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                ["bash", "--norc", "--noprofile", "-s"],
                executable=program,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name not in READ_AT_START},
                preexec_fn=os.setpgrp,  # So that `kill 0` spares the worker.
            )
        self._sees_processes = proc.describe(self._process.pid) is not None
        settings = f"__kx_folder={quote(self._folder)} __kx_program={quote(program)}"
        self._step(f"{settings}; source {quote(str(_SCRIPT))}")
        self.first_limits = self.limits()

    def run_cell(self, code: bytes, number: int, env: Mapping[str, str]) -> int:
        """Returns its exit code."""
        self.is_seeded |= bool(re.search(rb"\bRANDOM=", code))
        name, asks_its_name = f"cell {number}", b"BASH_SOURCE" in code
        script = self._write(name, _COME_BACK + code if asks_its_name else code)
        approach = f"\\__kx_approach {quote(name)}; " if asks_its_name else ""
        source = '\\source "$__kx_script"' if asks_its_name else f"\\source {quote(str(script))}"
        assignments = "".join(f"{variable}={quote(value)} " for variable, value in env.items())
        with self.relay.pipes() as (stdout, stderr):
            status, has_exit_handler = self._step(approach + _redirect(assignments + source, stdout, stderr))
            if status == _SYNTAX_ERROR and b"(" in code and not self._parses(script):
                # A syntax error inside `$(` corrupts the memory of bash 5.2, so a new shell takes over.
                self._step("\\builtin exit")
            if has_exit_handler and os.path.exists(stdout):
                handler = _redirect(f"{assignments}\\__kx_run_exit_handler {status}", stdout, stderr)
                # As in a script, only `exit` in the handler changes the status.
                status, _ = self._step(f"{handler}; __kx_status={status}")
        script.unlink(missing_ok=True)
        return status

    def ask(self, command: bytes) -> tuple[int, bytes]:
        """Returns the status and output of a command of our own."""
        script, answer = self._write("request", command), self._write("answer", b"")
        status, _ = self._step(f"\\source {quote(str(script))} </dev/null >|{quote(str(answer))} && \\builtin :")
        output = answer.read_bytes()
        script.unlink()
        answer.unlink()
        return status, output

    def collect(self, *commands: str) -> tuple[int, bytes]:
        """Runs commands of our own, each followed by the path of one file. Returns the status and what the file holds.

        They run outside any sourced file or function, which would hide some traps and set off others.
        """
        answer = self._write("answer", b"")
        status = self.tell(" && ".join(f"{command} {quote(str(answer))}" for command in commands))
        output = answer.read_bytes()
        answer.unlink()
        return status, output

    def tell(self, command: str) -> int:
        """Runs a command of our own outside any sourced file or function, and returns its status."""
        return self._step(f"{command} && \\builtin :")[0]

    def limits(self) -> dict[str, str]:
        """Returns the value for each option of `ulimit`, such as `-Sn`. The soft limits come first."""
        _, output = self.collect("\\builtin ulimit -Sa >>", "\\builtin printf '\\0' >>", "\\builtin ulimit -Ha >>")
        listings = zip("SH", os.fsdecode(output).split("\0"))
        return {f"-{kind}{letter}": value for kind, listing in listings for letter, value in _LIMIT.findall(listing)}

    def set_arguments(self, arguments: list[str]) -> None:
        """Sets `$1`, `$2` and so on."""
        self._step(f"\\builtin set -- {' '.join(map(quote, arguments))}")

    def wait(self, descriptor: int, seconds: float | None = None) -> bool:
        """Returns whether `descriptor` can be read in time.

        Meanwhile output flows, and if bash has ended, so does the worker.
        """
        ready = self.relay.wait([descriptor, self._woken], seconds)
        if self._woken in ready:
            os.read(self._woken, 4096)
            if self._process.poll() is not None:
                raise ShellEndedError(self._process.returncode)
        return descriptor in ready

    def _parses(self, script: Path) -> bool:
        command = [self._program, "--norc", "-n", "-O", "extglob", str(script)]
        return not subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True).returncode

    def _write(self, name: str, content: bytes) -> Path:
        os.makedirs(self._folder, 0o700, exist_ok=True)  # A cell may have removed it.
        path = Path(self._folder, name)
        path.write_bytes(content)
        return path

    def _step(self, command: str) -> tuple[int, bool]:
        """Returns the command's status, and whether a handler for EXIT is waiting."""
        earlier = self._children()
        answer = self._exchange(f"__kx_running=1; {command}", earlier)
        stopped, self.interrupts = self.interrupts, 0  # A handler for EXIT gets its turn.
        status, handler_length, was_left, flags, last_job = answer.split()[-5:]
        if stopped:
            self._end_new_processes(earlier)
        elif int(was_left):
            self._exchange("\\__kx_recover")
        self.flags, self._had_jobs = flags[1:].decode(), last_job != b":"
        return int(status), int(handler_length) > 0

    def _children(self) -> list[int]:
        if self._sees_processes:
            return system.children(self._process.pid)
        return self._jobs() if self._had_jobs else []

    def _jobs(self) -> list[int]:
        """Asks the shell for its children, since /proc is closed under Landlock."""
        listing = self._write("jobs", b"")
        self._exchange(f"\\builtin jobs -lr >|{quote(str(listing))}")
        pids = []
        for pid in map(int, _PID_IN_JOBS.findall(listing.read_bytes())):
            with contextlib.suppress(OSError, OverflowError):  # The text of a command can look like a pid.
                if os.getpgid(pid) == self._process.pid != pid:
                    pids.append(pid)
        return pids

    def _end_new_processes(self, earlier: list[int]) -> None:
        if self._sees_processes:
            new = set(self._children()).difference(earlier)
            processes.send_signal(processes.descendants(self._process.pid, earlier.__contains__), signal.SIGKILL)
        else:  # Their own children then belong to the front, which ends them.
            new = set(self._jobs()).difference(earlier)
            processes.send_signal(new, signal.SIGKILL)
        # The shell has to learn of their end now, or it would report that in the next cell.
        waiting = f"\\builtin wait {' '.join(map(str, new))} || \\builtin :; " if new else ""
        self._exchange(f"\\__kx_recover; {waiting}\\builtin jobs")

    def _exchange(self, command: str, earlier: list[int] | None = None) -> bytes:
        """Returns the shell's report. With `earlier`, an interrupt stops the command and spares those processes.

        The command then has to set `__kx_running`, so that a signal that comes late cuts no other short.
        """
        # Only a shell that has just taken over lacks the function.
        report = f"\\__kx_report || {{ \\source {quote(self._folder)}/state; \\__kx_report; }}"
        self._socket.sendall(os.fsencode(f"{_KEEP_SOCKET}; {command}\n{report}\n"))
        answer, due = b"", 0.0
        while not answer.endswith(b"\n"):
            if earlier is not None and self.interrupts and time.monotonic() >= due:
                self._stop(earlier)
                due = time.monotonic() + _REPEAT_STOP_SECONDS
            if self.wait(self._socket.fileno(), _REPEAT_STOP_SECONDS if self.interrupts else None):
                answer += self._receive()
        return answer

    def _receive(self) -> bytes:
        try:
            data = self._socket.recv(4096)
        except ConnectionError:
            data = b""
        if not data:
            raise ShellEndedError(self._process.wait())
        return data

    def _stop(self, earlier: list[int]) -> None:
        """Stops a cell, beginning with the shell, which would otherwise carry on once its child has ended."""
        pid, insist = self._process.pid, self.interrupts > 1
        processes.send_signal([pid], signal.SIGURG)
        if self._sees_processes:
            processes.send_signal(
                processes.descendants(pid, earlier.__contains__), signal.SIGKILL if insist else signal.SIGINT
            )
        else:
            # bash starts background jobs with both of these ignored.
            processes.send_signal([-pid], signal.SIGQUIT if insist else signal.SIGINT)

    def _on_interrupt(self, *_: object) -> None:
        self.interrupts += 1


def _redirect(command: str, stdout: str, stderr: str) -> str:
    """Redirects a command's output. bash keeps the old descriptor just above the new one, here out of a script's way.

    After a low `ulimit -n` they have to be kept from 10 up.
    """
    out, err = quote(stdout), quote(stderr)
    return (
        f"if \\exec 301</dev/null 302>|{out} 303>|{err}; then {command} <&301 >&302 2>&303; "
        f"else {command} </dev/null >|{out} 2>|{err}; fi"
    )


class ShellEndedError(Exception):
    def __init__(self, returncode: int) -> None:
        super().__init__(returncode)
        self.exit_code = processes.exit_code(returncode)
