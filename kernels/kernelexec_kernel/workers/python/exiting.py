"""Does what Python does as it exits, when the host is about to end a session's worker for good.

A worker that is rolled back, and a snapshot, are only ever killed, so they write nothing more.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import signal
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import attribution, library, open_files, streams, writers
from kernelexec_kernel.workers.python.compat import exit_handlers
from kernelexec_kernel.workers.python.saving.losses import explain

_HANDLER_SECONDS = 5  # The host allows twice that, which leaves time for the files.
_LATE_HANDLER_SECONDS = 0.2
_MOST_NOTICES = 20
_DEFINITIONS = (type, types.FunctionType, types.ModuleType)


def report() -> Message:
    """Returns the field of a reply that has the host ask for `finish`. Most sessions never need that."""
    imported = sys.modules.keys()
    # What these write at the end is not behind an open descriptor.
    writes_late = "dbm.dumb" in imported or not imported.isdisjoint(library.known.late_writers)
    return {"needs_finish": True} if writes_late or open_files.are_being_written() or exit_handlers.registered else {}


def wait_for_threads() -> None:
    """Waits for the threads and the `multiprocessing` children that are not daemons, as Python does after a script."""
    for stop_pool in reversed(getattr(threading, "_threading_atexits", ())):
        stop_pool()
    main = threading.current_thread()
    while busy := [each for each in threading.enumerate() if each is not main and not each.daemon and each.is_alive()]:
        busy[0].join()
    if util := sys.modules.get("multiprocessing.util"):
        # A manager's process runs until its finalizer ends it.
        servers = {id(each) for finalizer in list(util._finalizer_registry.values()) for each in finalizer._args or ()}
        for child in util.process.active_children():
            if not child.daemon and id(child) not in servers:
                child.join()


def finish(shell: Any, request: Message) -> Message:
    """Runs the exit handlers, closes the files, and lets go of the variables.

    A session that has been saved goes on later, so only the variables in `request["unsaved"]` come to their end.
    """
    notices: list[str] = []
    attribution.begin_cell(is_last=True)
    with _interrupted_after(_HANDLER_SECONDS):
        while exit_handlers.registered:
            handler = exit_handlers.registered.pop()
            with _noting_failure(f"The exit handler `{handler.name}`", notices):
                handler.call()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        unsaved = request["unsaved"]
        logging.shutdown()
        for writer in writers.find(is_saved=unsaved is not None):
            with _noting_failure(f"Closing an open {type(writer).__name__}", notices):
                writer.close()
        open_files.flush()
        _release(shell, list(shell.user_ns) if unsaved is None else unsaved)
    streams.flush()
    return {"notices": notices[:_MOST_NOTICES]}


HANDLERS: dict[str, Callable[[Any, Message], Message]] = {"finish": finish}


def _release(shell: Any, names: list[str]) -> None:
    """Has the destructors run, by which libraries that `writers` does not know finish their files."""
    namespace = shell.user_ns
    sys.last_value = sys.last_traceback = sys.last_exc = None  # type: ignore[attr-defined]
    shell.displayhook.flush()
    shell.user_ns_hidden.clear()
    # A destructor may use the definitions, and the variables that were made before its object.
    for name in reversed(names):
        if not issubclass(type(namespace.get(name)), _DEFINITIONS) and not str(name).startswith("__"):
            namespace.pop(name, None)
    gc.collect()


@contextlib.contextmanager
def _noting_failure(what: str, notices: list[str]) -> Iterator[None]:
    try:
        yield
    except SystemExit:
        pass
    except _Overdue:
        notices.append(f"{what} was stopped after {_HANDLER_SECONDS} s.")
    except Exception as error:
        notices.append(f"{what} failed: {type(error).__name__}: {explain(error)}")


class _Overdue(BaseException):
    """This is not an `Exception`, which the handler might swallow."""


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Stops the exit handler that is running by then. Each later one gets a moment."""

    def interrupt(number: int, frame: Any) -> None:
        if frame.f_globals is not globals() and frame.f_globals is not vars(contextlib):
            raise _Overdue

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, _LATE_HANDLER_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
