"""Adapts threads, asyncio, imports and `webbrowser` to a session."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

from kernelexec_kernel.workers.python import attribution, awaiting, notices, own_modules, tracebacks
from kernelexec_kernel.workers.python.compat import patching


def install() -> None:
    patching.after_import("threading", _attribute_threads)
    patching.after_import("concurrent.futures.thread", _attribute_executor)
    patching.after_import("multiprocessing.pool", _attribute_thread_pool)
    patching.after_import("asyncio", _provide_event_loop)
    patching.after_import("importlib.machinery", _track_own_modules)
    patching.after_import("webbrowser", _replace_browsers)


def _attribute_threads(module: Any) -> None:
    """Marks each new thread with the cell that starts it. `threading` offers no hook for that."""
    original = module.Thread.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        self._kernelexec_cell = attribution.current_owner()
        original(self)

    module.Thread.start = start


def _attribute_executor(module: Any) -> None:
    _attribute_tasks(module.ThreadPoolExecutor, "submit")


def _attribute_thread_pool(module: Any) -> None:
    for method in ("apply_async", "imap", "imap_unordered", "_map_async"):
        _attribute_tasks(module.ThreadPool, method)


def _attribute_tasks(pool: type, method: str) -> None:
    """Marks each task with the cell that submits it, since a pool's threads outlive the cell that made them."""
    original = getattr(pool, method)

    @functools.wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(attribution.run_for, attribution.current_owner())
        if args:
            args = (functools.partial(run, args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = functools.partial(run, kwargs["func"])
        return original(self, *args, **kwargs)

    setattr(pool, method, submit)


def _provide_event_loop(asyncio: Any) -> None:
    """Makes `asyncio.get_event_loop()` give the session's loop, as in a notebook. Python 3.14 would raise."""
    original = asyncio.get_event_loop

    @functools.wraps(original)
    def get_event_loop() -> Any:
        try:
            return original()
        except RuntimeError:
            if threading.current_thread() is not threading.main_thread():
                raise
        asyncio.set_event_loop(awaiting.session_loop())
        return original()

    asyncio.get_event_loop = get_event_loop


def _track_own_modules(machinery: Any) -> None:
    original = machinery.SourceFileLoader.get_code
    libraries = tuple(os.path.join(entry, "") for entry in sys.path if os.path.isabs(entry))

    def get_code(loader: Any, name: str) -> Any:
        if loader.path.startswith(libraries) or not tracebacks.is_users(loader.path):
            return original(loader, name)
        return own_modules.compile_source(loader, name)

    machinery.SourceFileLoader.get_code = get_code


def _replace_browsers(webbrowser: Any) -> None:
    """Tells the model when a library tries to open a page in a browser, which would otherwise do nothing."""

    class NoBrowser(webbrowser.BaseBrowser):  # type: ignore[misc]
        def open(self, url: str, new: int = 0, autoraise: bool = True) -> bool:
            notices.add(
                "There is no browser here, so a page was not shown. Save it as an .html file in the working directory "
                "for the user, or draw the chart with Matplotlib to see it."
            )
            return True

    browser = NoBrowser()
    webbrowser.get = lambda using=None: browser
    webbrowser.open = browser.open
