"""The Python worker's loop: one request at a time, each answered once."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from IPython.core.completer import provisionalcompleter
from IPython.utils.tokenutil import token_at_cursor

from kernelexec_kernel import bytecode, processes
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import requests
from kernelexec_kernel.workers.python import (
    advice,
    allowed_modules,
    attribution,
    changes,
    charts,
    displays,
    exiting,
    findings,
    library,
    notices,
    open_files,
    past,
    preload,
    saving,
    short_forms,
    snapshots,
    sql_names,
    stops,
    tables,
    tools,
    tracebacks,
    variables,
)
from kernelexec_kernel.workers.python.compat import landlock, patching, random_state
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.python.packages import SessionPackages
from kernelexec_kernel.workers.python.shell import get_shell
from kernelexec_kernel.workers.python.snapshots import saved
from kernelexec_kernel.workers.python.streams import StandardStreams
from kernelexec_kernel.workers.python.tracing import comparing, events, exporting, replaying
from kernelexec_kernel.workers.python.tracing.tracer import Tracer

_AS_IT_IS = contextlib.nullcontext()
_T = TypeVar("_T")


def main(channel: Channel, settings: Message, argument: str) -> None:
    if settings.get("is_cold"):
        processes.may_fork = False
        preload.prepare()
    _leave_template()
    sandbox = settings.get("sandbox", {})
    advice.has_network = sandbox.get("network", True) or sandbox.get("gateway", {}).get("has_pypi", False)
    if "KERNELEXEC_SHARED_MEMORY" in settings["env"]:
        landlock.install()
    if settings.get("bytecode"):
        patching.after_import("importlib.machinery", functools.partial(bytecode.use_cache, settings["bytecode"]))
    library.tell_limits()
    server = _Server(settings)
    link.connect(channel)
    link.offer_last_words()
    while link.connected:  # Otherwise a process that a cell forked has run off the cell's end.
        request = link.next_request()
        if request["type"] == "snapshot" and processes.may_fork:
            server.take_snapshot("reply")
            continue
        if request["type"] == "move":
            server.move()
            continue
        reply = server.answer(request)
        # After a failure the host may rather roll back.
        freezing = bool(request.get("snapshot")) and "error" not in reply and link.connected and processes.may_fork
        link.send({**reply, **bytecode.take_report(), **exiting.report(), "type": "reply", "freezing": freezing})
        if freezing:
            server.take_snapshot("frozen")


def _leave_template() -> None:
    tempfile.tempdir = None
    random_state.reseed_libraries()  # Or every session would draw the same numbers.


class _Server:
    def __init__(self, settings: Message) -> None:
        self._shell = get_shell()
        self._streams = StandardStreams()
        self._workspace, self._cwd = settings["workspace"], os.getcwd()
        packages = self._shell.packages = SessionPackages(settings)
        if settings.get("allowed_modules") is not None:
            allowed_modules.enforce(settings["allowed_modules"], str(packages.library))
        self._handlers: dict[str, Callable[[Any, Message], Message]] = {
            "start": self._start,
            "execute": self._execute,
            "snapshot": saved.take,
            "preload": preload.prepare_spare,
            "explain_stop": stops.explain,
            "complete": _complete,
            "inspect": _inspect,
            "offer_answers": _offer_answers,
            "undefined_names": past.undefined_names,
            **variables.HANDLERS,
            **tables.HANDLERS,
            **saving.HANDLERS,
            **exiting.HANDLERS,
            "compare_variable": comparing.compare_variable,
            "compare_file": functools.partial(comparing.compare_file, self._workspace),
            **exporting.HANDLERS,
            **replaying.HANDLERS,
            **packages.handlers,
        }
        self._shell.compile.source_folder = os.path.join(settings["packages"], "cells")  # type: ignore[attr-defined]
        self._shell.db = {}  # IPython's own store is on disk, where the template's sessions would share it.
        self._shell.history_manager.dir_hist[:] = [self._cwd]  # type: ignore[union-attr]
        self._tools = tools.StandIns(settings["tools"], settings["exchange"])
        self._recover: Callable[[Message], Message] | None = None
        saving.remember_start(settings)

    def take_snapshot(self, reply_type: str) -> None:
        try:
            connection, pid = snapshots.freeze(self._shell)
            try:
                link.send({"type": reply_type, "pid": pid}, [connection])
            finally:
                os.close(connection)
        except snapshots.Thawed as thawed:
            self._wake(thawed)
        except Exception as error:
            link.send({"type": reply_type, "refusal": f"{type(error).__name__}: {error}"})

    def move(self) -> None:
        try:
            snapshots.move(self._shell)
        except snapshots.Thawed as thawed:
            self._wake(thawed)

    def _wake(self, thawed: snapshots.Thawed) -> None:
        self._recover = thawed.recover
        link.connect(thawed.channel)
        link.offer_last_words()

    def _start(self, shell: Any, request: Message) -> Message:
        if "path" in request:
            return saved.restore(shell, request)
        recover, self._recover = self._recover, None
        return recover(request) if recover else {}

    def answer(self, request: Message) -> Message:
        try:
            try:
                link.arm()
                return self._handlers[request["type"]](self._shell, request)
            finally:
                link.disarm()
        except BaseException as error:
            link.disarm()
            return {"exit_code": 1, "error": tracebacks.describe(error)}
        finally:
            attribution.end_cell()
            self._streams.restore()

    def _execute(self, shell: Any, request: Message) -> Message:
        shell.failure, shell.exit_text = {}, None
        self._tools.offer(shell, request["tools"])
        attribution.begin_cell(is_last=request["is_last"])
        # The import system would miss a module written within one tick of its last look at the folder.
        sys.path_importer_cache.pop(self._cwd, None)
        watch = changes.Watch(shell, request["code"])
        tracer = _unless_it_fails(lambda: Tracer(shell, request["code"], self._workspace))
        environment = requests.environment(request["env"]) if request["env"] else _AS_IT_IS
        with environment, tables.displayed_with_rows(shell, request["table_rows"]):
            with events.recorded(tracer.events) if tracer else _AS_IT_IS:
                shell.run(request["code"], request["number"])
            has_exited = request["is_last_if_it_exits"] and shell.exit_text is not None
            if (request["is_last"] or has_exited) and not shell.failure:
                attribution.begin_cell(is_last=True)
                try:
                    exiting.wait_for_threads()
                except KeyboardInterrupt as interrupt:
                    shell.fail(interrupt)
                    notices.add("The code had ended, and was waiting for a thread or a process that is not a daemon.")
        chart_files: list[str] = []
        try:
            chart_files = charts.finish_cell(self._workspace)
        except Exception as error:
            if not shell.failure:
                shell.fail(error)
        open_files.flush()
        shell.tidy(request["number"])
        displays.update_widgets()
        changed = watch.report(functools.partial(past.statements_run, request["number"]))
        reply = {**shell.failure, **changed, "chart_files": chart_files}
        if tracer:
            reply["trace"] = _unless_it_fails(lambda: tracer.report(watch, shell.ended_at))
        sql_names.note_changes(shell, (each["name"] for each in reply["changed"]))
        if found := findings.take(has_failed=bool(shell.failure)):
            reply["findings"] = found
        if shell.exit_text is not None:
            reply["exit_text"] = shell.exit_text
        return {**reply, "tables": short_forms.take(), "notices": reply.get("notices", []) + notices.take()}


def _unless_it_fails(work: Callable[[], _T]) -> _T | None:
    """Tracing must not fail a cell. The host takes one that has no trace to depend on everything."""
    try:
        return work()
    except Exception:
        return None


def _offer_answers(shell: Any, request: Message) -> Message:
    shell.answers = request["answers"]
    return {}


def _complete(shell: Any, request: Message) -> Message:
    code, cursor = request["code"], request["cursor"]
    with provisionalcompleter():
        found = list(shell.Completer.completions(code, cursor))
    start = min((each.start for each in found), default=cursor)
    return {"matches": [code[start : each.start] + each.text for each in found], "start": start}


def _inspect(shell: Any, request: Message) -> Message:
    try:
        name = token_at_cursor(request["code"], request["cursor"])
        return {"text": shell.object_inspect_text(name, detail_level=request["detail"])}
    except KeyError:
        return {"missing": True}
