"""What HTTP and Ray both carry: an operation and an error as data."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field

from kernelexec import errors
from kernelexec.backends.seeds import MissingSeedsError
from kernelexec.backends.targets import RefusedOptionsError
from kernelexec.background import offload
from kernelexec.models.base import Model
from kernelexec.operations import OPERATIONS, Operation

MAX_MESSAGE_CHARACTERS = 20_000


class Fault(Model):
    """An error as data, for its way from a server to a client."""

    kind: str
    """This is the name of a class in `kernelexec.errors`."""
    message: str
    reason: str | None = None
    """This may be `unknown_session`, `unknown_call`, `missing_seeds`, `refused_options`, `key_reused`,
    `reply_dropped` or `stopping`.
    """
    missing_seeds: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, error: errors.KernelExecError) -> Self:
        """Describes an error by its nearest public class."""
        kind = next(each.__name__ for each in type(error).__mro__ if each.__name__ in errors.__all__)
        if isinstance(error, MissingSeedsError):
            return cls(kind=kind, message=str(error), reason="missing_seeds", missing_seeds=error.names)
        reason = "refused_options" if isinstance(error, RefusedOptionsError) else None
        return cls(kind=kind, message=str(error), reason=reason)

    def to_error(self) -> errors.KernelExecError:
        """Returns the error to raise in the client. An unknown kind becomes the base class."""
        if self.reason == "missing_seeds":
            return MissingSeedsError(self.missing_seeds)
        kind: type[errors.KernelExecError] = getattr(
            errors, self.kind if self.kind in errors.__all__ else "KernelExecError"
        )
        if self.reason == "refused_options":
            kind = RefusedOptionsError
        return kind(self.message[:MAX_MESSAGE_CHARACTERS])


@dataclass(frozen=True)
class EncodedOperation:
    """An operation as data: its name, its arguments as JSON values, and the bytes of its `binary_field`."""

    method: str
    arguments: dict[str, Any]
    content: bytes | None

    @classmethod
    async def of(cls, operation: Operation[Any]) -> Self:
        binary = operation.binary_field
        arguments = operation.model_dump(mode="json", exclude={binary or ""})
        return cls(operation.method, arguments, await offload(operation.encode_binary) if binary else None)

    async def dispatch(self, perform: Callable[[Operation[Any]], Awaitable[Any]]) -> object:
        """Decodes the operation on a server, has `perform` carry it out, and returns the encoded result."""
        kind, arguments = OPERATIONS[self.method], dict(self.arguments)
        if kind.binary_field:
            arguments[kind.binary_field] = await asyncio.to_thread(kind.decode_binary, self.content or b"")
        operation = kind.from_json(arguments)
        result = await perform(operation)
        return None if kind.result_type is None else await asyncio.to_thread(operation.encode_result, result)
