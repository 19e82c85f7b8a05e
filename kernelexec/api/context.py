"""Which session a call belongs to, and what it should find there."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from kernelexec.api.blocking.sessions import Session
from kernelexec.api.context_keywords import check_metadata
from kernelexec.api.handles import SessionHandle, check_session_id
from kernelexec.api.keywords import NoKeywords
from kernelexec.backends.seeds import Seed
from kernelexec.errors import OptionError, SessionNotFoundError, VariableError
from kernelexec.operations.sessions import OfferSeeds
from kernelexec.options import AbsolutePath, Arguments
from kernelexec.packing import check_name


class _ContextArguments(Arguments):
    working_directory: AbsolutePath | None


class CodeExecutorContext:
    """Names a session and seeds it with variables.

    A seed is sent when it is new to the session or differs from what the last context was built with, so neither
    building the same context for every request nor using an old one again wipes newer work. Other keyword arguments
    are the caller's, kept in `metadata`. One that is an option of an executor, a session or a call, or that seems
    meant for `session_id`, raises `OptionError`. A type checker reports them all, so typed code fills `metadata`.
    """

    def __init__(
        self,
        session_id: str | None = None,
        variables: Mapping[str, Any] | None = None,
        working_directory: str | os.PathLike[str] | None = None,
        **kwargs: Unpack[NoKeywords],
    ) -> None:
        if not isinstance(variables, Mapping | None):
            raise OptionError("Invalid variables: it should map names to values")
        check_metadata(kwargs, has_session_id=session_id is not None)
        self.session_id = uuid.uuid4().hex if session_id is None else check_session_id(session_id)
        self.working_directory: Path | None = _ContextArguments.check(
            working_directory=working_directory
        ).working_directory
        self.metadata: dict[str, Any] = dict(kwargs)
        seeds = (Seed(name, value) for name, value in (variables or {}).items())
        self._seeds = {seed.name: seed for seed in seeds}
        self._session: SessionHandle | None = None

    @property
    def variables(self) -> dict[str, Any]:
        """Returns a copy of the seeds. For live values, use `get_variable`."""
        return {name: seed.value for name, seed in self._seeds.items()}

    def set_variable(self, name: str, value: Any) -> None:
        """Seeds a variable. It is sent before the session's next call, even if it equals the last seed."""
        seed = Seed(name, value, forced=True)
        seed.compute_digest()
        if (earlier := self._seeds.get(seed.name)) and not earlier.repeated:  # The session has not heard of it.
            with contextlib.suppress(VariableError):  # What cannot be sent has replaced nothing.
                seed.replaces = earlier.replaces if earlier.forced else earlier.compute_digest()
        # Replaced, not changed, since a call in progress may be reading it.
        self._seeds = self._seeds | {seed.name: seed}
        if self._session and self._session.owner.is_open:
            self._session.perform(OfferSeeds(seeds={seed.name: seed}))

    def get_variable(self, name: str, default: Any = None) -> Any:
        """Returns the live value, or the seed before this context's first call.

        Raises `SessionNotFoundError` once its session has gone.
        """
        seed = self._seeds.get(check_name(name))
        if self._session and self._session.owner.is_open and self._session.perform(OfferSeeds(seeds={})).result():
            return Session(self._session).get_variable(name, default)
        if self._session and not (seed and seed.forced):
            raise SessionNotFoundError(
                f"The value of {name!r} cannot be read, because session {self.session_id!r} or its executor has ended. "
                "Read it earlier, or use context.variables for the seeds (see CHANGELOG.md)."
            )
        return seed.value if seed else default

    def __repr__(self) -> str:
        return f"CodeExecutorContext(session_id={self.session_id!r}, variables={list(self._seeds)})"
