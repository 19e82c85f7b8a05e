"""What clients send. As in any Google API, a field has two spellings and base64 has two alphabets."""

import time
from typing import Annotated, Any, Literal, Self

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from kernelexec.servers.http.leases import MAX_LEASE_SECONDS
from kernelexec.servers.http.refusals import Refusal


class GoogleMessage(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, val_json_bytes="base64", extra="forbid")

    @classmethod
    async def read(cls, request: Request) -> Self:
        """Reads a request's body as this message, whatever its content type. No body is an empty message."""
        try:
            return cls.model_validate_json(await request.body() or b"{}")
        except ValidationError as error:
            raise RequestValidationError(error.errors(include_input=False)) from None


class NewEngine(GoogleMessage):
    display_name: str | None = None
    description: str | None = None
    labels: dict[str, str] | None = None
    spec: dict[str, Any] | None = None


class EngineDeletion(GoogleMessage):
    force: bool = False


class CodeSpec(GoogleMessage):
    code_language: Literal["LANGUAGE_UNSPECIFIED", "LANGUAGE_PYTHON", "LANGUAGE_JAVASCRIPT"] = "LANGUAGE_PYTHON"
    machine_config: Literal["MACHINE_CONFIG_UNSPECIFIED", "MACHINE_CONFIG_VCPU4_RAM4GIB"] | None = None


class SandboxSpec(GoogleMessage):
    code_execution_environment: CodeSpec = CodeSpec()


class NewSandbox(GoogleMessage):
    display_name: str | None = None
    description: str | None = None
    spec: SandboxSpec = SandboxSpec()
    ttl: Annotated[str, Field(pattern=r"^[0-9]{1,20}(\.[0-9]{1,9})?s$")] | None = None
    expire_time: AwareDatetime | None = None

    @property
    def language(self) -> str:
        return "javascript" if self.spec.code_execution_environment.code_language == "LANGUAGE_JAVASCRIPT" else "python"

    def lifetime(self) -> float:
        if self.ttl and self.expire_time:
            raise Refusal(400, "Give a sandbox either ttl or expireTime, not both.")
        if self.expire_time:
            seconds = self.expire_time.timestamp() - time.time()
        else:
            seconds = float(self.ttl.removesuffix("s")) if self.ttl else MAX_LEASE_SECONDS
        if seconds <= 0:
            raise Refusal(400, "A sandbox's ttl or expireTime has to reach into the future.")
        return seconds


class Metadata(GoogleMessage):
    attributes: dict[str, bytes] = Field(default_factory=dict)


class Chunk(GoogleMessage):
    data: bytes = b""
    mime_type: str | None = None
    metadata: Metadata | None = None

    @property
    def file_name(self) -> bytes | None:
        attributes = self.metadata.attributes if self.metadata else {}
        return attributes.get("file_name", attributes.get("fileName"))


class ExecuteCodeRequest(GoogleMessage):
    inputs: list[Chunk] = Field(default_factory=list, fail_fast=True, max_length=10_000)


class Code(BaseModel):
    code: str
