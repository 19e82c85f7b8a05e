"""The life of a snapshot: frozen after a cell, then asleep until the front has a use for it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import faulthandler
import gc
import os
import random
import select
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import proc, syscalls
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers.python import awaiting, forking, library, open_files, saving, variables
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.python.snapshots import branching, descriptors, mappings, repair, runtimes, sqlite_files

_ALL_SIGNALS = tuple(map(int, signal.valid_signals()))
_MOST_NAMED = 20
_READY_SECONDS = 20  # The front gives a freezing worker 30.
# Pools start their threads again, and libraries their own helpers.
_REPLACEABLE_THREADS = ("concurrent.futures", "multiprocessing", "asyncio", "IPython")

_times_at_last_fork: dict[int, float | None] = {}


class Thawed(BaseException):
    """`freeze` raises this in a new worker that comes from the snapshot."""

    def __init__(self, channel: Channel, recover: Callable[[Message], Message]) -> None:
        self.channel = channel
        self.recover = recover
        """Call this with the request to start, once the host has restored the files. It says what did not survive."""


class _ThreadRan(Exception):
    """A native thread woke while the worker was being copied, so the copy may hold a lock of that thread's."""


def freeze(shell: Any) -> tuple[int, int | None]:
    """Takes a snapshot. Returns the descriptor of the socket on which it listens, and its pid if that is known."""
    while True:
        with contextlib.suppress(_ThreadRan):  # The copy ends when its socket is closed.
            return _freeze(shell)


def _freeze(shell: Any) -> tuple[int, int | None]:
    ours, theirs = (end.detach() for end in _socket.socketpair())
    try:
        snapshot = _FrozenCopy(shell, sparing=(ours, theirs, *link.descriptors()))
        pid = snapshot.clone()
    except BaseException:
        os.close(ours)
        os.close(theirs)
        raise
    if pid == 0:
        snapshot.sleep(theirs, closing=ours)
    os.close(theirs)
    if not _is_asleep(ours):
        os.close(ours)
        raise OSError("the copy of the worker ended, or did not get ready")
    return ours, pid


def _is_asleep(connection: int) -> bool:
    """Waits for the snapshot's word that it has left the worker's session and let go of its descriptors.

    Until then it would pass for a process of the next cell's, and be killed with it.
    """
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(_READY_SECONDS * 1000) and os.read(connection, 1))


class _FrozenCopy:
    def __init__(self, shell: Any, sparing: tuple[int, ...]) -> None:
        self._shell = shell
        self._threads = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
        has_native_threads = proc.thread_count() > 1 + len(self._threads)
        if has_native_threads:
            runtimes.pause_openmp()
        self._pause = library.pause()
        self._unfit = library.are_unfit_for_forks() or not self._pause.is_complete
        self._has_threads = bool(self._threads) or has_native_threads
        self._owes_a_fork = False
        self._random_state = random.getstate() if self._has_threads else None
        self._directory = "."
        with contextlib.suppress(OSError):
            self._directory = os.getcwd()
        self._has_children = syscalls.has_children()
        self._children = set(system.children(os.getpid()) if self._has_children else ())  # Landlock hides them.
        self._helpers = repair.helper_pids()
        self.descriptors = descriptors.survey(sparing)

    def clone(self) -> int | None:
        pid = None
        try:
            pid = self._clone_beside_threads() if self._has_threads else _clone_quietly()
        finally:
            if pid != 0:
                self._pause.resume()
        return pid

    def _clone_beside_threads(self) -> int | None:
        """Skips the costly fork if no thread has run since the last one, at which their libraries found them safe.

        The libraries then get their fork when the snapshot wakes.
        """
        global _times_at_last_fork
        times = forking.native_thread_times()
        if not self._threads and times.items() <= _times_at_last_fork.items():
            self._owes_a_fork = True
            pid = forking.clone_as_sibling()
            if pid == 0 or (pid and times == forking.native_thread_times()):
                return pid
            if pid:
                raise _ThreadRan
        self._owes_a_fork = False
        _times_at_last_fork = {} if self._threads else times  # Beside Python's threads, a fork may skip the libraries.
        return clone_by_fork()

    def sleep(self, front: int, closing: int) -> NoReturn:
        """Waits for the front.

        Most snapshots are never used and each page touched is copied, so it puts off all that it can.
        """
        try:
            # No handler or finaliser of the user's may run here: its effects would be real.
            self._collecting = gc.isenabled()
            gc.disable()
            self._signal_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
            system.set_name("kx-snapshot")
            os.setsid()
            os.close(closing)
            link.disconnect()
            descriptors.copy_nameless_files(self.descriptors)
            descriptors.let_go(self.descriptors)
            os.write(front, b".")
            waiting = _socket.socket(fileno=front)
            waiting.setblocking(True)  # Whatever default timeout a cell has set.
            if not waiting.recv(1, _socket.MSG_PEEK):
                os._exit(0)
            channel = Channel.on(waiting.detach())
            while True:
                channel = self._serve(channel)
        except Thawed:
            raise
        except BaseException:
            os._exit(0)

    def _serve(self, front: Channel) -> Channel:
        """Serves one request, and returns the channel on which this process gets its next."""
        request = front.receive()
        channel = Channel.on(front.descriptors.popleft())
        self._random_state = self._random_state or random.getstate()
        if request["type"] == "save":
            list(processes.reap())
            if forking.fork() == 0:
                processes.run_and_exit(lambda: self._save(front, channel, request))
        elif request["type"] == "follow":
            if forking.clone_as_sibling() == 0:
                front.close()
                self._follow(channel)
                return channel
        elif request["type"] == "branch":
            if not (self._unfit or forking.is_unfit()) and forking.clone_as_sibling() == 0:
                front.close()
                parents = branching.become_branch(channel)
                descriptors.leave_parent(self.descriptors)
                raise Thawed(channel, lambda _: self._recover_as_branch(parents))
        elif (clone_by_fork() if self._owes_a_fork else _clone_quietly()) == 0:
            os.setsid()
            system.set_name("kx-worker")
            front.send({"type": "thawed", "pid": os.getpid()})
            front.close()
            raise Thawed(channel, self._recover_in_place)
        channel.close()
        return front

    def _follow(self, front: Channel) -> None:
        """Enters the sandbox to which the session has moved. Here, above its branches, none of its code may run."""
        branching.enter(front)
        with contextlib.suppress(OSError):
            os.chdir(self._directory)
        descriptors.leave_sandbox(self.descriptors)
        front.send({"type": "thawed", "pid": os.getpid()})

    def _save(self, front: Channel, channel: Channel, request: Message) -> None:
        system.set_name("kx-autosave")
        front.close()
        os.nice(10)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        # Ends this process even if it is stuck in native code.
        faulthandler.dump_traceback_later(request["seconds"], exit=True, file=2)
        self._restore_random_state()
        if self.descriptors:
            descriptors.reopen_for_reading(self.descriptors, open_files.by_descriptor())
        channel.send({**saving.save(self._shell, request), "type": "reply"})

    def _restore_random_state(self) -> None:
        if self._random_state:
            random.setstate(self._random_state)  # A fork reseeds it.

    def _recover_as_branch(self, parents: list[mappings.Mapping]) -> Message:
        mappings.leave_parent(parents)
        return self._recover("")

    def _recover_in_place(self, request: Message) -> Message:
        return self._recover(mappings.read_map() or request.get("mappings", ""))

    def _recover(self, memory_map: str) -> Message:
        shared = mappings.shared(memory_map)
        self._restore_random_state()
        with contextlib.suppress(OSError):
            os.chdir(self._directory)  # Restoring the files may have made it anew.
        main_thread: Any = threading.main_thread()
        main_thread._native_id = os.getpid()
        dead = {each.number for each in self.descriptors if not (each.is_file or each.is_held)}
        unfinished = sqlite_files.in_transactions(self.descriptors)
        lost = descriptors.reopen(self.descriptors, only_if_unchanged={*self._pause.files, *unfinished})
        lost += mappings.follow_files(shared, self.descriptors) + mappings.changed_private(memory_map, self.descriptors)
        replaced = sqlite_files.replaced(self.descriptors)
        named, mended = variables.user_variables(self._shell), repair.Repair(self._helpers)
        mended.mend_loops([awaiting.current_loop(), *named.values()])
        if self._threads:
            mended.mend_pools()
        mended.forget_helpers(self._shell)
        lost += repair.broken_variables(named, dead, had_threads=bool(self._threads))
        lost += self._lost_threads(named) + self._lost_unnamed(lost, dead, mended)
        if self._has_children:
            repair.end_children()
        self._pause.resume()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
        if self._collecting:
            gc.enable()
        listed = ", ".join(lost[:_MOST_NAMED])
        if len(lost) > _MOST_NAMED:
            listed += f" and {len(lost) - _MOST_NAMED} more"
        notices = [f"These did not survive: {listed[:5000]}."] if lost else []
        notices += mappings.describe_anonymous(shared, named)
        if replaced & unfinished:  # A fresh worker would connect again, but would lose the transaction.
            names = ", ".join(sorted(map(os.path.basename, replaced)))[:5000]
            notices.append(f"These SQLite files are now copies: {names}. Commit, then connect again to write more.")
        needs_to_reconnect = bool(replaced) and not replaced & unfinished
        return {"notices": notices, "unfit": self._unfit or forking.is_unfit() or needs_to_reconnect}

    def _lost_threads(self, named: dict[str, Any]) -> list[str]:
        names = {id(value): f"`{name}`" for name, value in named.items()}
        replaceable = (*_REPLACEABLE_THREADS, *library.known.helper_threads)
        return [
            f"the thread {names.get(id(thread), thread.name)}"
            for thread in self._threads
            if hasattr(thread, "_target")  # One that has just ended has none.
            and (id(thread) in names or not _origin(thread).startswith(replaceable))
        ]

    def _lost_unnamed(self, lost: list[str], dead: set[int], mended: repair.Repair) -> list[str]:
        """Returns notices of the losses that no variable refers to directly."""
        connections = [each for each in self.descriptors if each.number in dead - mended.descriptors]
        has_children = bool(self._children - mended.helpers or (self._has_children and not mended.helpers))
        has_pipes = any(each.path.startswith("pipe:") or each.is_terminal for each in connections)
        kinds = (
            ("child process", "child processes", has_children),
            ("socket", "open sockets", any(each.path.startswith("socket:") for each in connections)),
            ("pipe", "open pipes", has_pipes and not mended.helpers),  # A pool's cannot be told from others.
        )
        return [text for kind, text, is_lost in kinds if is_lost and not any(kind in each for each in lost)]


def _origin(thread: Any) -> str:
    return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", ""))


def clone_by_fork() -> int | None:
    """Forks twice, which gives libraries their say. Returns 0 in the copy, whose pid the original does not learn."""
    with _child_signal_hidden():
        middle = forking.fork()
        if middle == 0:
            with contextlib.suppress(OSError):
                if forking.fork() == 0:
                    return 0
            os._exit(0)
        with contextlib.suppress(ChildProcessError):  # A cell may reap children by itself.
            os.waitpid(middle, 0)
    return None


@contextlib.contextmanager
def _child_signal_hidden() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler):
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # One of the cell's may have ended.
                signal.raise_signal(signal.SIGCHLD)


def _clone_quietly() -> int | None:
    """Copies this process without telling any library, which is sound only with one thread."""
    pid = forking.clone_as_sibling()
    return clone_by_fork() if pid is None else pid
