"""Sessions for conversations that have no id. Each run gets one, which a later run finds again by its history."""

import logging
import re
import threading
import time
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Self

from kernelexec.api.base import BaseCodeExecutor, ManagedExecutor
from kernelexec.api.blocking.managers import SessionManager
from kernelexec.api.blocking.sessions import Session

MAX_KEPT_SESSIONS = 256
"""An executor keeps this many of the latest, in case their conversations go on."""
RUN_SILENCE_SECONDS = 1800
"""A run that has made no call for this long is taken to have ended, since its objects may outlast it."""
_MAX_CLUES = 100_000
_RANDOM = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

logger = logging.getLogger("kernelexec")


class Run:
    """One run of an agent, which has ended when this object is gone."""

    def __init__(self) -> None:
        self.session_id: str | None = None

    @classmethod
    def of(cls, carrier: object, part: Hashable = None) -> Self:
        """Returns the run that rides on one of the framework's objects, and so lives as long as that does."""
        runs: dict[Hashable, Self] = vars(carrier).setdefault("_kernelexec_runs", {})
        return runs.setdefault(part, cls())

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A framework copies a run that it pauses.


@dataclass
class _Kept:
    runs: weakref.WeakSet[Run] = field(default_factory=weakref.WeakSet)
    can_go_on: bool = False
    last_used: float = 0
    turn: int = 0
    """This counts the runs that have continued it."""


class Conversations:
    """The sessions that adapters have made on one executor.

    A clue is something that only one conversation has, such as the id of a call that it made. One that turns up in a
    second session, as with a model's cached answer, leads to neither from then on. Only those of a session's
    latest turn continue it, or all who begin with a copy of one history would share its session.
    """

    _by_manager: ClassVar[weakref.WeakKeyDictionary[object, "Conversations"]] = weakref.WeakKeyDictionary()

    def __init__(self, manager: SessionManager | None = None) -> None:
        self._manager = weakref.ref(manager) if manager else lambda: None
        self._sessions: OrderedDict[str, _Kept] = OrderedDict()
        self._clues: OrderedDict[Hashable, tuple[str, int] | None] = OrderedDict()
        self._advised: set[str] = set()
        self._lock = threading.Lock()

    @classmethod
    def on(cls, executor: BaseCodeExecutor) -> "Conversations":
        """Returns an executor's conversations, which outlast an agent that is built for one request."""
        if not isinstance(executor, ManagedExecutor):
            return cls()
        return cls._by_manager.setdefault(executor.manager, cls(executor.manager))

    def join(
        self, run: Run, known: Iterable[Hashable] = (), new: Iterable[Hashable] = (), partner: Hashable = None
    ) -> tuple[str, bool]:
        """Returns a run's session, and whether that is new.

        `known` are the clues in the run's history, latest first. `new` are those by which a later run will know it.
        `partner` is the clue of a run that works on the same turn.
        """
        with self._lock:
            if run.session_id not in self._sessions:
                run.session_id = self._find(partner, known)
            is_new = run.session_id is None
            session_id = run.session_id = run.session_id or uuid.uuid4().hex
            session = self._sessions.setdefault(session_id, _Kept())
            session.runs.add(run)
            session.last_used = time.monotonic()
            self._sessions.move_to_end(session_id)
            for clue in new:
                session.can_go_on = True
                origin = self._clues.setdefault(clue, (session_id, session.turn))
                if origin and origin[0] != session_id:
                    self._clues[clue] = None
                self._clues.move_to_end(clue)
            while len(self._clues) > _MAX_CLUES:
                self._clues.popitem(last=False)
            if is_new:
                self._delete_ended()
        return session_id, is_new

    def has_seen(self, clue: Hashable) -> bool:
        return clue in self._clues

    def advise(self, advice: str) -> None:
        """Tells the agent's builder, once, how to name conversations."""
        if advice not in self._advised:
            self._advised.add(advice)
            logger.warning("%s See CHANGELOG.md.", advice)

    def _find(self, partner: Hashable, known: Iterable[Hashable]) -> str | None:
        if (origin := self._clues.get(partner)) and origin[0] in self._sessions:
            return origin[0]
        for session_id, turn in filter(None, map(self._clues.get, known)):
            if (session := self._sessions.get(session_id)) and session.turn == turn:
                session.turn += 1
                return session_id
        return None

    def _delete_ended(self) -> None:
        manager, silent_since = self._manager(), time.monotonic() - RUN_SILENCE_SECONDS
        for rank, (session_id, session) in enumerate(reversed([*self._sessions.items()])):
            if rank < MAX_KEPT_SESSIONS:
                is_needed = bool(session.runs) or session.can_go_on
            else:
                is_needed = bool(session.runs) and session.last_used > silent_since
            if not is_needed:
                del self._sessions[session_id]
                if manager and manager._handle.is_open:
                    manager._handle.delete(session_id)  # The call that is starting need not wait for this.


class AdapterSessions:
    """The sessions of an adapter that offers one as `.session`, which the host may prepare before any run."""

    def __init__(self, executor: BaseCodeExecutor, first_id: str | None) -> None:
        self._executor = executor
        self.first = executor.session(first_id or uuid.uuid4().hex)
        self._first_conversation: str | None = None
        self._lock = threading.Lock()

    def of(self, conversation: str) -> Session:
        """Returns `first` for the first conversation that asks, and for any other the session of that name."""
        with self._lock:
            self._first_conversation = self._first_conversation or conversation
        return self.first if conversation == self._first_conversation else self._executor.session(conversation)


def clues_from(*ids: object) -> list[Hashable]:
    """Returns some ids as one clue, or none if another conversation could have them too, as it could `call_0`."""
    return [ids] if any(isinstance(each, str) and _RANDOM.search(each) for each in ids) else []
