"""What the routes share: their common parameters, and the forms of a reply."""

from typing import Annotated

from fastapi import Header, Path, Query, Response
from pydantic import BaseModel

from kernelexec.remote.http import protocol
from kernelexec.remote.messages import Fault
from kernelexec.servers.http.refusals import Refusal

SESSION = "/v1/sessions/{session}"

Segment = Annotated[
    str, Path(description="As it is if it has only letters, digits, - and _. Otherwise ~ and its base64url.")
]
Create = Annotated[bool, Query(description="Make the session if there is none with this id.")]
Key = Annotated[
    str | None,
    Header(alias=protocol.IDEMPOTENCY_HEADER, max_length=255, description="A retry with the same key is not redone."),
]


def reply(content: BaseModel | bytes, status: int = 200) -> Response:
    body = content if isinstance(content, bytes) else protocol.encode(content)
    return Response(body, status, media_type="application/json")


def fault_of(refusal: Refusal) -> Fault:
    kind = refusal.kind or ("LimitError" if refusal.status in (413, 429) else "KernelExecError")
    return Fault(kind=kind, message=refusal.message, **refusal.details)
