"""What every request says of its session: which one it is, and the options that it must have."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelexec.errors import OptionError
from kernelexec.platforms.sandbox_options import SessionOptions


class RefusedOptionsError(OptionError):
    """A request did nothing, because its session cannot take the options that came with it."""


@dataclass(eq=False)
class OwnOptions:
    """The options that one handle was given, or that came with one request to a server."""

    options: SessionOptions
    is_taken: bool = False
    shared: "_SharedOptions" = field(default_factory=lambda: _SharedOptions())


@dataclass(eq=False)
class _SharedOptions:
    """What all of one session's handles were given."""

    taken: SessionOptions = field(default_factory=SessionOptions)
    pending: list[OwnOptions] = field(default_factory=list)
    """The session has yet to take or refuse these."""


@dataclass(frozen=True)
class Target:
    """The session that a request is for. It is made if there is none."""

    session_id: str
    directory: Path | None = None
    """This is its working directory, if the caller has chosen one."""
    is_one_off: bool = False
    """Such a session ends with its one cell, and is never saved."""
    options: OwnOptions | None = None


class GivenOptions:
    """The options that one pool's sessions were given.

    They go with each request for as long as a handle has them, since the session may have been made anew.
    """

    def __init__(self) -> None:
        self._shared: weakref.WeakValueDictionary[str, _SharedOptions] = weakref.WeakValueDictionary()
        self._pending: dict[str, _SharedOptions] = {}
        """This keeps those that no request has delivered yet, though their handle may be gone."""

    def give(self, session_id: str, options: SessionOptions) -> OwnOptions:
        """Has all requests for a session carry these options from now on. Any thread may call this."""
        shared = self._shared.setdefault(session_id, _SharedOptions())
        own = OwnOptions(options, shared=shared)
        shared.pending.append(own)
        self._pending[session_id] = shared
        return own

    def forget(self, session_id: str) -> None:
        self._pending.pop(session_id, None)
        self._shared.pop(session_id, None)

    @contextlib.contextmanager
    def delivering(self, target: Target) -> Iterator[SessionOptions | None]:
        """Yields the options that a request has to carry, around their delivery.

        Once some have been refused, only the handle that was given them sends them.
        """
        own = target.options
        shared = self._shared.get(target.session_id) or (own.shared if own else None)
        if shared is None:
            yield None
            return
        sent = list(shared.pending)
        if own and not own.is_taken and own not in sent:
            sent.insert(0, own)
        try:
            yield functools.reduce(SessionOptions.updated, (each.options for each in sent), shared.taken)
        except RefusedOptionsError:
            self._settle(target.session_id, shared, sent)
            raise
        for each in sent:
            if not each.is_taken:  # Otherwise a later request has delivered it, perhaps with newer ones.
                shared.taken, each.is_taken = shared.taken.updated(each.options), True
        self._settle(target.session_id, shared, sent)

    def _settle(self, session_id: str, shared: _SharedOptions, sent: list[OwnOptions]) -> None:
        for each in sent:
            if each in shared.pending:
                shared.pending.remove(each)
        if not shared.pending and self._pending.get(session_id) is shared:
            del self._pending[session_id]
