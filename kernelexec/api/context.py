"""Which session a call belongs to, and what it should find there."""

import difflib
import os
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelexec.api.handles import SessionHandle, check_session_id
from kernelexec.api.sessions import Session
from kernelexec.backends.seeds import Seed
from kernelexec.errors import OptionError
from kernelexec.options import AbsolutePath, Arguments
from kernelexec.packing import check_name

# What is likely meant by a keyword that is close to one of these, without letter case or underscores.
_LIKELY_MEANT = {
    **dict.fromkeys(("sessionid", "session"), "session_id"),
    **dict.fromkeys(("variables", "vars"), "variables"),
    **dict.fromkeys(("workingdirectory", "workingdir", "workdir", "cwd"), "working_directory"),
    **{name.replace("_", ""): f"execute(..., {name}=)" for name in ("timeout", "input_files", "atomic")},
}


class _Arguments(Arguments):
    working_directory: AbsolutePath | None


class CodeExecutorContext:
    """Names a session and seeds it with variables.

    A seed is sent when it is new to the session or differs from what was last seeded, so building the same context
    for every request does not wipe the cells' work. Other keyword arguments are the caller's, kept in `metadata`;
    one that looks like a misspelt option gives a `UserWarning`.
    """

    def __init__(
        self,
        session_id: str | None = None,
        variables: Mapping[str, Any] | None = None,
        working_directory: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(variables, Mapping | None):
            raise OptionError("Invalid variables: it should map names to values")
        self.session_id = uuid.uuid4().hex if session_id is None else check_session_id(session_id)
        self.working_directory: Path | None = _Arguments.check(working_directory=working_directory).working_directory
        self.metadata = kwargs
        for name in kwargs:
            if close := difflib.get_close_matches(name.lower().replace("_", ""), _LIKELY_MEANT, n=1, cutoff=0.85):
                message = f"{name}= is only kept in the context's metadata. Did you mean {_LIKELY_MEANT[close[0]]}?"
                warnings.warn(message, stacklevel=2)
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
        # Replaced, not changed, since a call in progress may be reading it.
        self._seeds = self._seeds | {seed.name: seed}
        if self._session and self._session.owner.is_open:
            self._session.offer({seed.name: seed})

    def get_variable(self, name: str, default: Any = None) -> Any:
        """Returns the live value, or the seed while this context has no session."""
        if self._session and self._session.owner.is_open and self._session.offer({}).result():
            return Session(self._session).get_variable(name, default)
        seed = self._seeds.get(check_name(name))
        return seed.value if seed else default

    def __repr__(self) -> str:
        return f"CodeExecutorContext(session_id={self.session_id!r}, variables={list(self._seeds)})"
