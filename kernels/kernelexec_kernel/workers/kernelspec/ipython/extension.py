"""Runs inside a stock ipykernel, and makes its cells end the way that the Python worker's do."""

from __future__ import annotations

import inspect
import os
import shutil
import signal
import subprocess
import sys
import warnings
from typing import Any, cast

from IPython.core.getipython import get_ipython

from kernelexec_kernel import own_json
from kernelexec_kernel.documents import preview
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import requests
from kernelexec_kernel.workers.kernelspec.ipython import KEY, REPLY, REQUEST
from kernelexec_kernel.workers.python import (
    attribution,
    awaiting,
    charts,
    endings,
    exiting,
    library,
    notices,
    open_files,
    saving,
    short_forms,
    streams,
    tables,
    tracebacks,
    variables,
)
from kernelexec_kernel.workers.python.compat import exit_handlers, random_state, sqlite_connections
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.python.saving import registering_calls

_run_command = os.system
_FLUSH_SECONDS = 0.02


def install() -> None:
    shell: Any = get_ipython()
    # The bridge is about to remove the profile, and nothing may bring it back.
    del os.environ["IPYTHONDIR"]
    shell.db = {}
    for name in ("FORCE_COLOR", "CLICOLOR_FORCE", "CLICOLOR"):
        os.environ.pop(name, None)
    sys.argv[:] = [""]
    os.system = _interruptible_system
    warnings.filterwarnings("ignore", "To exit: use")
    shell.push({"exit": endings.exit_cell, "quit": endings.exit_cell}, interactive=False)
    shell.enable_matplotlib = lambda gui=None: (None, "inline")  # Charts are captured with any backend.
    _repair_streams(shell.kernel.session)
    link.connect(cast(Channel, _DisplayChannel(shell)))
    charts.install(shell)
    preview.install()
    for patches in (sqlite_connections, registering_calls, random_state, exit_handlers, library):
        patches.install()
    _Requests(shell).install()
    saving.remember_start({})


class _DisplayChannel:
    """Stands in for the Python worker's link to the front, so that its charts go out as Jupyter displays."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def send(self, message: Message, descriptors: object = ()) -> None:
        if message["type"] == "display":
            self._shell.display_pub.publish(message["data"], message["metadata"])

    def close(self) -> None:
        """Does nothing, since the sockets are the kernel's."""


class _Requests:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._kernel = shell.kernel
        self._stock_execute = shell.kernel.do_execute
        self._workspace = os.getcwd()
        self._number = 0
        self._failure: Message = {}

    def install(self) -> None:
        self._kernel.do_execute = self._execute
        self._kernel.shell_handlers[REQUEST] = self._answer
        self._shell.showtraceback = self._shell.showsyntaxerror = self._shell.showindentationerror = self._note_error
        self._shell.system = self._system
        self._shell.compile.get_code_name = lambda *_: tracebacks.cell_name(self._number)

    def _answer(self, stream: Any, identity: Any, message: Message) -> None:
        request = message["content"]
        handler = {**variables.HANDLERS, **tables.HANDLERS, **saving.HANDLERS, **exiting.HANDLERS}.get(request["type"])
        try:
            refusal = {"refusal": f"a stock kernel does not support {request['type']}"}
            answer = handler(self._shell, request) if handler else refusal
        except BaseException as error:
            answer = endings.after_error(error)
        self._kernel.session.send(
            stream, REPLY, {"status": "ok", KEY: answer | exiting.report()}, message, ident=identity
        )

    async def _execute(self, **arguments: Any) -> Message:
        call = self._kernel.get_parent()["metadata"][KEY]
        self._shell.execution_count = self._number = call["number"]
        self._failure = {}
        attribution.begin_cell()
        # The import system would miss a module written within one tick of its last look at the folder.
        sys.path_importer_cache.pop(self._workspace, None)
        with_rows = tables.displayed_with_rows(self._shell, call["table_rows"])
        try:
            # Every cell of a stock kernel runs inside its event loop.
            with requests.environment(call["env"]), with_rows, awaiting.nested_runs_allowed():
                reply = self._stock_execute(**arguments)
                reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            chart_files = self._finish_cell()
        if reply["status"] != "ok":
            reply["evalue"] = ""  # Ours is bounded.
        extras = {"chart_files": chart_files, "tables": short_forms.take(), "notices": notices.take()}
        return {**reply, KEY: {**self._failure, **extras, **exiting.report()}}

    def _finish_cell(self) -> list[str]:
        try:
            return charts.finish_cell(self._workspace)
        except Exception as error:
            self._failure = self._failure or endings.after_error(error)
            return []
        finally:
            open_files.flush()
            attribution.end_cell()
            for kept in ("outputs", "exceptions"):  # IPython keeps these for ever, even with history off.
                getattr(self._shell.history_manager, kept, {}).clear()

    def _note_error(self, details: Any = None, *_: Any, **__: Any) -> None:
        error = (details if isinstance(details, tuple) else sys.exc_info())[1]
        if error is not None:
            self._failure = endings.after_error(error)

    def _system(self, command: str) -> None:
        """Serves `!command`. IPython's own gives it a terminal, on which it would wait for input."""
        streams.flush()  # Printed text goes ahead of what the child writes.
        status = subprocess.call(self._shell.var_expand(command, depth=1), shell=True, executable=shutil.which("bash"))
        self._shell.push({"_exit_code": status}, interactive=False)
        if status:
            self._failure = requests.command_failure(status)


def _interruptible_system(command: Any) -> int:
    """Takes the place of `os.system`, which ignores SIGINT, so that an interrupt would end the command and not the
    cell.
    """
    streams.flush()
    status = _run_command(command)
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGINT:
        raise KeyboardInterrupt
    return status


def _repair_streams(session: Any) -> None:
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        stream = getattr(sys, name)
        stream.buffer = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        stream.fileno = stream.buffer.fileno
        stream.flush_interval = _FLUSH_SECONDS
    stock_pack = session.pack

    def pack(content: Any) -> Any:
        try:
            return stock_pack(content)
        except UnicodeEncodeError:  # One lone surrogate would lose the whole message.
            return own_json.dumps(content, ensure_ascii=False, default=str).encode(errors="replace")

    session.pack = pack
