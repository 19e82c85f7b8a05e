"""Writes a namespace, leaving out the variables that cannot be pickled."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource
import select
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kernelexec_kernel import own_json, processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import forking, library, open_files, past
from kernelexec_kernel.workers.python.compat import exit_handlers
from kernelexec_kernel.workers.python.saving import addresses, process, set_order, settings, statefile
from kernelexec_kernel.workers.python.saving.losses import FATAL, STALLED, Losses, explain

STALL_SECONDS = 15.0
_STALL_TICKS = 15
_INTERPRETER_NAMES = {"__name__", "__doc__", "__package__", "__loader__", "__spec__", "__builtin__", "__builtins__"}
# Linux keeps at least 128 MB free below the main stack, whatever its limit was at the start.
_STACK_BYTES = 100 * 2**20
_DEEPEST_NESTING = 100_000
_MOST_ATTEMPTS = 10
_SET_ORDER = "<order of sets>"
"""This setting comes last, since it is made from what has been pickled."""


class _SaveStalled(BaseException):
    """This is not an `Exception`, which the variable's own code might swallow."""


class _SaveWatch:
    """Tells the host which variable is being pickled, and gives up on one that stalls."""

    def __init__(self, marker: Any) -> None:
        self._marker = marker.fileno()
        self._is_pickling = False
        self._idle_ticks = 0

    def mark(self, name: str) -> None:
        os.ftruncate(self._marker, os.pwrite(self._marker, name.encode(errors="replace"), 0))

    def note_progress(self) -> None:
        self._idle_ticks = 0

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, self._tick)
        timer = signal.setitimer(signal.ITIMER_REAL, STALL_SECONDS / _STALL_TICKS, STALL_SECONDS / _STALL_TICKS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)

    def _tick(self, number: int, frame: Any) -> None:
        """Counts ticks and not seconds, since a process that gets no processor time has not stalled."""
        os.utime(self._marker)  # By this the host tells a slow save from a hang in native code.
        self._idle_ticks += 1
        if self._is_pickling and self._idle_ticks > _STALL_TICKS:
            raise _SaveStalled(f"{STALLED} for {STALL_SECONDS:g} s")

    def dump(self, pickler: Any, name: str, value: Any) -> str | None:
        """Returns why the variable cannot be pickled, if it cannot. Raises if the fault is not the variable's."""
        self.mark(name)
        self.note_progress()
        try:
            try:
                self._is_pickling = True
                pickler.dump_variable(name, value)
            finally:
                self._is_pickling = False
        except KeyboardInterrupt:
            raise
        except MemoryError:
            raise OSError(f"there was not enough memory for `{name}`") from None
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE):
                raise
            if pickler.file.failure:
                raise pickler.file.failure from None
            return explain(error)
        return None


def save(shell: Any, request: Message) -> Message:
    """Writes the namespace to `request["path"]`. The reply lists what was left out, or says why nothing was saved."""
    path, skip = request["path"], set(request.get("skip", ()))
    losses = Losses()
    if not forking.is_unfit():  # A thread that the fork left behind may hold a buffer's lock for good.
        open_files.flush()
    if any(map(_runs_a_cells_code, threading.enumerate())):
        losses.differences.append("Threads that were running have been stopped.")
    if handlers := ", ".join(dict.fromkeys(f"`{each.name}`" for each in exit_handlers.registered if each.is_own)):
        losses.differences.append(
            f"Exit handlers run when the kernel that has them ends, and are not saved: {handlers}."
        )
    values = {**_variables(shell), **settings.capture(shell.user_ns, losses), _SET_ORDER: None}
    losses.differences += addresses.stale_holders(_variables(shell))
    losses.unsaved.update({name: FATAL for name in values if name in skip})
    try:
        with open(path + ".at", "wb") as marker, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write = functools.partial(_write_what_can_be, request, shell.user_ns, values, losses, _SaveWatch(marker))
            if _needs_a_child(request):
                reply = _save_in_child(write, path, losses.unsaved, STALL_SECONDS + 5)
            else:
                reply = write()
        os.unlink(path + ".at")
    except OSError as error:
        return {"refusal": f"the session's state could not be written: {error}"}
    system.return_free_memory()
    return reply


def _write_what_can_be(
    request: Message, namespace: Any, values: dict[str, Any], losses: Losses, watch: _SaveWatch
) -> Message:
    try:
        with watch.ticking(), _room_for_deep_values():
            while not (written := _write(request, namespace, values, losses, watch)):
                pass
    except ImportError as error:
        return {"refusal": f"saving a session needs cloudpickle (pip install cloudpickle): {error}"}
    except (OSError, _SaveStalled) as error:
        return {"refusal": f"the session's state could not be written: {error}"}
    return {**losses.report(), **written}


def _write(request: Message, namespace: Any, values: dict[str, Any], losses: Losses, watch: _SaveWatch) -> Message:
    """Writes the whole file and returns how to read it, or adds to `losses` and returns nothing."""
    from kernelexec_kernel.workers.python.saving.pickling import StatePickler

    names = [name for name in values if name not in losses.unsaved]
    with contextlib.closing(
        statefile.StateWriter(request["path"], request.get("known", ()), watch.note_progress)
    ) as file:
        pickler = StatePickler(file, namespace)
        for name in names:
            # The memo will hold the setting, and a cycle would keep every value alive after a cell has deleted it.
            value = set_order.Setting(weakref.proxy(pickler)) if name == _SET_ORDER else values[name]
            if reason := watch.dump(pickler, name, value):
                # The memo now lists objects that were not written, so the rest is only probed.
                losses.unsaved[name], file.is_discarding = reason, True
                pickler = StatePickler(file, namespace)
        if file.is_discarding:
            return {}
        watch.mark("")
        losses.differences += pickler.differences
        described = process.describe(values.values())
        index = {"process": described, "past": past.to_saved(described["cells"]), "names": names}
        file.finish({**index, "folders": pickler.folders, **vars(losses)})
    return {"segments": file.output.segments, "pieces": file.output.pieces}


@contextlib.contextmanager
def _room_for_deep_values() -> Iterator[None]:
    """Lets a long chain of objects be pickled. From Python 3.12, C code has a limit that cannot be raised."""
    if not system.CAN_GROW_STACK or threading.current_thread() is not threading.main_thread():
        yield
        return
    depth, (soft, hard) = sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_STACK, (max(soft, _STACK_BYTES), hard))
        sys.setrecursionlimit(max(depth, _DEEPEST_NESTING))
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))


def _runs_a_cells_code(thread: Any) -> bool:
    code = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return getattr(code, "__module__", None) == "__main__"


def _variables(shell: Any) -> dict[str, Any]:
    hidden, absent = shell.user_ns_hidden, object()
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and name not in _INTERPRETER_NAMES and hidden.get(name, absent) is not value
    }


def _needs_a_child(request: Message) -> bool:
    places = {forks.is_saved_in for _, forks in library.in_use(library.known.forks)}
    is_possible = processes.may_fork and "the worker" not in places
    return is_possible and bool(request.get("apart") or "a child" in places)


def _save_in_child(write: Callable[[], Message], path: str, unsaved: dict[str, str], patience: float) -> Message:
    """Saves in a child process. Each variable that ends a child joins `unsaved`, which `write` then leaves out."""
    for _ in range(_MOST_ATTEMPTS):
        answer, was_killed = _answer_of_child(write, path, patience)
        if answer.endswith(b"\n"):
            return dict(own_json.loads(answer))
        culprit, _ = _progress(path)
        if was_killed:  # That is no fault of the variable's.
            return {"refusal": f"the process that was saving `{culprit}` was killed, most likely for lack of memory"}
        if not culprit or culprit in unsaved:
            break
        unsaved[culprit] = FATAL
    return {"refusal": "the process that was saving the variables crashed or hung"}


def _answer_of_child(write: Callable[[], Message], path: str, patience: float) -> tuple[bytes, bool]:
    """Returns what the child wrote, and whether something else killed it."""
    reader, writer = os.pipe()
    with open(reader, "rb") as answer, open(writer, "wb") as sending:
        child = forking.fork()
        if child == 0:
            try:
                sending.write(own_json.dumps(write()).encode() + b"\n")
                sending.flush()
            finally:
                os._exit(0)
        try:
            sending.close()
            poller, seen = select.poll(), None
            poller.register(answer, select.POLLIN)
            while seen != (seen := _progress(path)):
                if poller.poll(patience * 1000):
                    line = answer.readline()
                    return line, not line and syscalls.was_killed(child)
            return b"", False
        finally:
            with contextlib.suppress(ChildProcessError):
                processes.send_signal([child], signal.SIGKILL)
                os.waitpid(child, 0)


def _progress(path: str) -> tuple[str, int]:
    """Returns the variable that is being saved, and when the saver last gave a sign of life."""
    with open(path + ".at", encoding="utf-8", errors="replace") as marker:
        return marker.read(), os.fstat(marker.fileno()).st_mtime_ns
