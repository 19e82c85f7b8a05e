"""One cell: its environment, its time limit and how it ended."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import inspect
import io
import linecache
import math
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kernelexec_kernel.guest.files import Workspace
from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers import requests
from kernelexec_kernel.workers.python import writes

_MOST_FIGURES = 50
_WAKE_SECONDS = 0.1
_cell_names: dict[str, str] = {}
"""This maps the file name that IPython made up for a failed cell to the cell's own name."""


class GuestCell:
    """Runs at most once, either through `run` or as the next cell of an IPython that it `follow`s."""

    def __init__(self, request: Message, namespace: dict[str, Any], workspace: Workspace) -> None:
        self.outcome: Message = {}
        self._request, self._namespace, self._workspace = request, namespace, workspace
        self._name = f"<cell {request['number']}>"
        self._began: float | None = None
        self._ended = False
        self._alarm = threading.Timer(request["timeout"], self._time_out)
        self._alarm.daemon = True
        self._environment = contextlib.ExitStack()
        self._shell: Any = None
        self._last_line = math.inf

    def follow(self, shell: Any) -> None:
        self._shell = shell
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._after_ipython)

    def run(self) -> None:
        if self._began is not None or self._ended:
            return
        try:
            try:
                self._begin()
                value = self._evaluate(self._request["code"])
                if value is not None:
                    text, most = repr(value), self._request["max_output"]
                    self.outcome.update(value=shorten(text, most), truncated=len(text) > most)
            finally:
                self.end()
            self.outcome["figures"] = _take_figures()
        except BaseException as error:
            self._fail(error)
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close("all")

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._alarm.cancel()
        if self._began is not None:
            self.outcome["seconds"] = time.monotonic() - self._began
        self._environment.close()
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._begin)
            self._shell.events.unregister("post_run_cell", self._after_ipython)

    def statements_run(self) -> list[ast.stmt]:
        code = self._request["code"]
        return writes.begun(writes.parse(self._shell.transform_cell(code) if self._shell else code), self._last_line)

    def _begin(self, _: object = None) -> None:
        self._workspace.remove_replies()
        self._began = time.monotonic()
        self._environment.enter_context(requests.environment(self._request["env"]))
        self._namespace.pop("_exit_code", None)
        # Only the main thread can be interrupted. Elsewhere the host's deadline applies.
        if threading.current_thread() is threading.main_thread():
            if not self._shell:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            elif loop := asyncio._get_running_loop():
                self._keep_waking(loop)
            self._alarm.start()

    def _keep_waking(self, loop: asyncio.AbstractEventLoop) -> None:
        """Has the loop turn now and then. ipykernel cancels an `await` on SIGINT, but does not wake the loop for it."""
        if not self._ended:
            loop.call_later(_WAKE_SECONDS, self._keep_waking, loop)

    def _time_out(self) -> None:
        if not self._ended:
            self.outcome["timed_out"] = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _after_ipython(self, result: Any) -> None:
        if self._began is None:  # This is the end of the cell that made us.
            return
        self.end()
        error = result and (result.error_before_exec or result.error_in_exec)
        if error is not None:
            if frames := _frames(error):
                _cell_names[frames.tb_frame.f_code.co_filename] = self._name
            self._fail(error)
        elif code := self._namespace.get("_exit_code"):
            self.outcome.update(requests.command_failure(code))

    def _evaluate(self, code: str) -> object:
        linecache.cache[self._name] = (len(code), None, [line + "\n" for line in code.split("\n")], self._name)
        tree = ast.parse(code, self._name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or code.rstrip().endswith(";"):
            return self._execute(tree, "exec")
        tree.body.pop()
        self._execute(tree, "exec")
        return self._execute(ast.Expression(last.value), "eval")

    def _execute(self, tree: Any, mode: str) -> object:
        compiled = compile(tree, self._name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(compiled, self._namespace)
        if not compiled.co_flags & inspect.CO_COROUTINE:
            return value
        if asyncio._get_running_loop() is None:
            return asyncio.run(value)
        threads = ThreadPoolExecutor(1)
        try:
            return threads.submit(asyncio.run, value).result()
        finally:
            threads.shutdown(wait=False)

    def _fail(self, error: BaseException) -> None:
        self._last_line = frames.tb_lineno if (frames := _frames(error)) else 0
        if isinstance(error, SystemExit):
            if error.code not in (None, 0):
                self._exit((error.code % 256 or 1) if isinstance(error.code, int) else 1, "SystemExit", str(error.code))
            return
        text = "".join(traceback.format_exception(type(error), error, _frames(error))).rstrip("\n")
        for made_up, name in _cell_names.items():
            text = text.replace(made_up, name)
        try:
            value = str(error)
        except Exception:
            value = ""
        self._exit(1, type(error).__name__, value, text)

    def _exit(self, code: int, name: str, value: str, text: str = "") -> None:
        most = self._request["max_output"]
        error = {"name": name, "value": shorten(value, most), "traceback": shorten(text or f"{name}: {value}", most)}
        self.outcome.update(exit_code=code, error=error)


def _frames(error: BaseException) -> Any:
    """Returns the traceback from the cell's own first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_name != "<module>":
        frames = frames.tb_next
    return frames


def _take_figures() -> list[bytes]:
    """Returns the figures that the cell left open, as PNG."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return []
    figures = []
    for number in pyplot.get_fignums()[:_MOST_FIGURES]:
        if (figure := pyplot.figure(number)).axes:
            file = io.BytesIO()
            figure.savefig(file, format="png", bbox_inches="tight")
            figures.append(file.getvalue())
    pyplot.close("all")
    return figures
