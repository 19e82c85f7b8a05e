"""What a client decides. The rest is the server's."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from kernelexec.options import Arguments, Environment, HostTools, OnAudit, Seconds, no_startup_variables
from kernelexec.platforms.sandbox_options import SandboxOptions
from kernelexec.remote.http.protocol import check_token


def _check_url(url: str) -> str:
    url = url.strip()
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\0- ]", url):
        raise ValueError("it should look like http://127.0.0.1:8000 or https://sandbox.example.com")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError("it cannot hold a user, a password, a query or a fragment; pass the token as token=")
    return url.rstrip("/")


class Address(Arguments):
    url: Annotated[str, AfterValidator(_check_url)]
    token: Annotated[str, AfterValidator(check_token), Field(repr=False)]


class RemoteOptions(Arguments):
    timeout: Seconds | None = None
    env: Annotated[Environment, no_startup_variables("so set it on the server: `kernelexec serve --env`")] | None = None
    tools: HostTools = Field(default_factory=dict)
    on_audit: OnAudit | None = None
    retry_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 30
    reply_timeout: Seconds = 30

    @classmethod
    def _explain(cls, fault: Any) -> str:
        name = fault["loc"][0] if fault["type"] == "extra_forbidden" else None
        if name in SandboxOptions.model_fields:
            return f"{name} is the server's to decide: set it where the server starts (see `kernelexec serve --help`)"
        return super()._explain(fault)
