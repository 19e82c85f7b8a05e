"""The operations on a session as a whole. The pool carries them out, since the session may not be open."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Self

from pydantic import SkipValidation

from kernelexec.errors import LimitError, OptionError, SessionExistsError
from kernelexec.models import SessionAuditEvent
from kernelexec.operations.base import Audited, Operation, R, Route
from kernelexec.options import CheckpointName

MAX_FORKS = 4096


class _OfPool(Operation[R], Generic[R]):
    performer = "pool"
    is_idempotent = True
    needs_kernel = creates_session = takes_options = False


class _IfFound(_OfPool[bool]):
    """The result says whether there is such a session, which over HTTP is all that the status says."""

    has_empty_reply = True

    def result_without_session(self, session_id: str) -> bool:
        return False


class Exists(_IfFound):
    """Tells whether the session is live or saved."""

    route = Route("GET", "/exists")
    access = "at_once"


class Interrupt(_OfPool[bool]):
    """Stops the running cell, and tells whether there was one."""

    route = Route("POST", "/interrupt", "interrupted")
    access = "at_once"

    def result_without_session(self, session_id: str) -> bool:
        return False


class OfferSeeds(_IfFound):
    """Gives the session seeds, which reach the kernel before its next request."""

    route = Route("POST", "/seeds")

    seeds: SkipValidation[Mapping[str, Any]]


class Hibernate(_OfPool[list[str]]):
    """Saves the session and ends its kernel. Returns notices of what could not be saved."""

    route = Route("POST", "/hibernate", "notices")

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "hibernated"}

    def result_without_session(self, session_id: str) -> list[str]:
        return []


class Release(_OfPool[None]):
    """Stops the session's cells. Then hibernates it if there is a state directory, and deletes it otherwise."""

    public_name = "close"
    access = "at_once"
    ends_session = True

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "closed"}

    def result_without_session(self, session_id: str) -> None:
        return None


class Delete(_IfFound):
    """Interrupts the session's cell, and removes its variables and files."""

    route = Route("DELETE", "", name="delete_session")
    access = "at_once"
    ends_session = True


class Fork(Operation[None]):
    """Copies the variables and files into several new sessions, or else into none."""

    performer = "pool"
    route = Route("POST", "/fork_many")
    access = "barrier"

    session_ids: list[str]
    at: CheckpointName | None = None
    """This is the checkpoint to copy. By default it is the present state."""
    reseed: bool = False
    """This says whether each fork draws other random numbers."""

    @classmethod
    def of(cls, session_ids: Iterable[str], at: str | None, reseed: bool) -> Self:
        """Checks a caller's arguments."""
        if isinstance(session_ids, str | bytes) or not isinstance(session_ids, Iterable):
            raise OptionError("Invalid session_ids: it should be a list of ids, such as ['try-1', 'try-2']")
        fork = cls.check(session_ids=list(itertools.islice(session_ids, MAX_FORKS + 1)), at=at, reseed=reseed)
        if len(fork.session_ids) > MAX_FORKS:
            raise LimitError(f"One call can make {MAX_FORKS:,} forks. Make a checkpoint, and fork at it several times.")
        for session_id, count in Counter(fork.session_ids).most_common(1):
            if count > 1:
                raise SessionExistsError(f"The id {session_id!r} is given more than once")
        return fork
