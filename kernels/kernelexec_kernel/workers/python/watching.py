"""Checks the calls that the session's own code makes to a library, in a way that the code cannot notice."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from kernelexec_kernel.workers.python import attribution, tracebacks
from kernelexec_kernel.workers.python.link import link

_SINGLE_VALUES = frozenset({str, int, float})
_is_users = functools.lru_cache(maxsize=1000)(tracebacks.is_users)


class Call(NamedTuple):
    """A call that has returned."""

    result: Any
    caller: FrameType
    """This may be the library's, on behalf of `origin`."""
    origin: FrameType
    """This is the session's own code."""

    def is_given(self, keyword: str, options: dict[str, Any]) -> bool:
        """Tells whether the code itself has passed a keyword. A library passes its defaults on as if it had."""
        if self.caller is self.origin:
            return keyword in options
        return any(type(each) is tuple and keyword in each for each in self.origin.f_code.co_consts)

    def local(self, name: str) -> Any:
        """Returns a variable of the library's functions that led to the call, or None."""
        frame: FrameType | None = self.caller
        while frame and frame is not self.origin:
            if name in frame.f_code.co_varnames:
                return frame.f_locals.get(name)
            frame = frame.f_back
        return None

    def next_step(self) -> str:
        """Returns the attribute that the code takes of the result, "=" if it assigns the result, or else ""."""
        step = next(each for each in dis.get_instructions(self.origin.f_code) if each.offset > self.origin.f_lasti)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return str(step.argval)
        return "=" if step.opname.startswith("STORE_") else ""


def watch(owner: Any, name: str, check: Callable[..., object], *, via: tuple[str, ...] = ()) -> None:
    """Has each call of a function or method followed by `check`, which gets a `Call` and then the same arguments.

    The library's own calls count only if they come from a function whose full name starts with one of `via`.
    """
    original = getattr(owner, name)
    package = original.__module__.partition(".")[0]
    folder = os.path.dirname(sys.modules[package].__file__ or "") + os.sep

    def watched(*args: Any, **options: Any) -> Any:
        try:
            result = original(*args, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Leaves this frame out.
            raise
        if not args or type(args[0]) not in _SINGLE_VALUES:
            with contextlib.suppress(Exception):
                caller = sys._getframe(1)
                if origin := _origin(caller, folder, via):
                    check(Call(result, caller, origin), *args, **options)
        return result

    # A library blames a warning on the first frame outside its own folder, which must not be this one.
    watched.__code__ = watched.__code__.replace(co_filename=os.path.join(folder, "kernelexec_kernel", "watching.py"))
    functools.update_wrapper(watched, original)
    setattr(owner, name, watched)
    if not isinstance(owner, type):  # Pickle insists on finding this very function under its name.
        for module in (original.__module__, original.__globals__["__name__"]):
            if getattr(sys.modules[module], name, None) is original:
                setattr(sys.modules[module], name, watched)


def _origin(caller: FrameType, folder: str, via: tuple[str, ...]) -> FrameType | None:
    frame: FrameType | None = caller
    is_librarys = caller.f_code.co_filename.startswith(folder)
    if is_librarys and not f"{caller.f_globals['__name__']}.{caller.f_code.co_name}".startswith(via):
        return None
    while frame and frame.f_code.co_filename.startswith(folder):
        frame = frame.f_back
    is_own = frame and _is_users(frame.f_code.co_filename) and link.connected and attribution.in_running_cell()
    return frame if is_own else None
