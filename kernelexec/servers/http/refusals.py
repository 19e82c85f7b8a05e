"""Why a request is refused, before any protocol has put that in its own shape."""

from typing import Any

from kernelexec import errors
from kernelexec.backends.seeds import MissingSeedsError
from kernelexec.remote.messages import Fault
from kernelexec.servers.tokens import without_scope

RETRY_AFTER_SECONDS = 2
SERVER_FAILED = "The server failed. Its log says where."

# The first that matches decides.
_STATUSES: tuple[tuple[type[errors.KernelExecError], int], ...] = (
    (errors.NotFoundError, 404),
    (errors.ProcessError, 409),
    (errors.WorkspaceFileExistsError, 409),
    (MissingSeedsError, 409),
    (errors.LimitError, 413),
    (errors.UndoError, 409),
    (errors.CheckpointError, 409),
    (errors.SessionExistsError, 409),
    (errors.StateError, 409),
    (errors.ClosedError, 409),
    (errors.KernelError, 503),
)


class Refusal(Exception):
    def __init__(self, status: int, message: str, kind: str = "", **details: Any) -> None:
        """Makes a refusal.

        `kind` is the name of the `KernelExecError` behind it, if there is one. Our own API sends `details`.
        """
        super().__init__(message)
        self.status = status
        self.message = message.encode(errors="replace").decode()
        self.kind = kind
        self.details = details

    @classmethod
    def of(cls, error: errors.KernelExecError, scope: str) -> "Refusal":
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 400)
        fault = Fault.of(error)
        details = fault.model_dump(exclude={"kind", "message"}, exclude_defaults=True)
        return cls(status, without_scope(scope, fault.message), fault.kind, **details)

    def copy(self) -> "Refusal":
        """Returns a copy with no traceback, which would hold on to the request's body for as long as the refusal is
        kept.
        """
        return Refusal(self.status, self.message, self.kind, **self.details)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": str(RETRY_AFTER_SECONDS)} if self.status in (429, 503) else {}
