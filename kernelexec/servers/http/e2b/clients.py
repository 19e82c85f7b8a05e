"""Keeps E2B's clients from sending code or files to E2B.

A client that has no `sandbox_url`, or ignores it, builds an address from the sandbox's domain, by default E2B's own.
"""

import re

from fastapi import Request

from kernelexec.servers.http.refusals import Refusal

DOMAIN = "set-sandbox-url-and-upgrade-e2b-code-interpreter.invalid"
"""No name in `.invalid` has an address or a certificate."""

INTERPRETER_TEMPLATE = "code-interpreter-v1"

_PYTHON_SDK = re.compile(r"e2b-python-sdk/(\d{1,9})\.(\d{1,9})\.(\d{1,9})")
# `e2b-code-interpreter` ignores `sandbox_url` before 2.9, and does not send its version. Its 2.9.2 needs this `e2b`.
_OLDEST_FOR_CODE = (2, 39, 1)


def refuse_if_code_would_stray(request: Request, template: str) -> None:
    """Refuses an older client whose template shows that it is made for `run_code`."""
    found = _PYTHON_SDK.match(request.headers.get("user-agent", ""))
    if template == INTERPRETER_TEMPLATE and found and tuple(map(int, found.groups())) < _OLDEST_FOR_CODE:
        raise Refusal(
            400,
            f"This client has e2b {'.'.join(found.groups())}, and the e2b-code-interpreter of its time ignores "
            "sandbox_url: run_code would not reach this server, as it is built to send code to E2B's own hosts. "
            "Install e2b-code-interpreter 2.9.2 or later, or use e2b.Sandbox, which has commands and files. "
            'In the OpenAI Agents SDK, that is sandbox_type="e2b".',
        )
