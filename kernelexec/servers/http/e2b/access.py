"""Who may reach a sandbox.

`connect` has to hand out a sandbox's tokens again, yet they should not be on disk. So they are derived from
the API key, which that call carries, and the lease holds only their digests.
"""

import functools
import hashlib
import hmac

from fastapi import Request

from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

KIND = "e2b-sandbox"

API_KEY = "X-API-Key"
SANDBOX_ID = "E2b-Sandbox-Id"
ACCESS_TOKEN = "X-Access-Token"
TRAFFIC_TOKEN = "E2B-Traffic-Access-Token"

# The SDK sends the access token alone on any other call.
_REQUIRED = {"execute": (ACCESS_TOKEN, TRAFFIC_TOKEN), "contexts": (TRAFFIC_TOKEN,)}


def issue_tokens(request: Request, sandbox_id: str) -> dict[str, str]:
    """Returns a sandbox's new tokens, each by the header in which it comes back."""
    secret = _stretch(request.headers[API_KEY].strip())
    return {
        header: hmac.new(secret, f"{header} {sandbox_id}".encode(), "sha256").hexdigest()
        for header in (ACCESS_TOKEN, TRAFFIC_TOKEN)
    }


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def admit_to_sandbox(service: Service, request: Request) -> str:
    """Checks a sandbox's own tokens, and returns its owner's scope."""
    sandbox = addressed(service, request)
    for header in _REQUIRED.get(request.scope["path"].lstrip("/").partition("/")[0], (ACCESS_TOKEN,)):
        if not hmac.compare_digest(digest(request.headers.get(header, "")), sandbox.details["digests"][header]):
            raise Refusal(401, f"The {header} header is missing, or is not this sandbox's.")
    if sandbox.scope not in service.tokens.scopes:
        raise Refusal(401, "The API key that created this sandbox is no longer accepted.")
    return sandbox.scope


def addressed(service: Service, request: Request) -> Lease:
    """Returns the sandbox that a call goes to. Ask after reading the body, since the sandbox may end meanwhile."""
    sandbox_id = request.headers[SANDBOX_ID]
    if sandbox := service.leases.get(KIND, sandbox_id):
        return sandbox
    # Only 502 makes `is_running` return False.
    raise _not_found(sandbox_id, 502 if request.scope["path"] == "/health" else 404)


def owned(service: Service, request: Request, sandbox_id: str) -> Lease:
    sandbox = service.leases.get(KIND, sandbox_id)
    if sandbox is None or sandbox.scope != request.state.scope:
        raise _not_found(sandbox_id, 404)
    return sandbox


def _not_found(sandbox_id: str, status: int) -> Refusal:
    return Refusal(status, f"The sandbox {sandbox_id[:100]} was not found. It may have timed out or been killed.")


@functools.lru_cache(maxsize=1024)
def _stretch(api_key: str) -> bytes:
    # With a fast hash, a sandbox's token would give away a key that a person chose.
    return hashlib.scrypt(api_key.encode(), salt=b"kernelexec e2b tokens", n=2**14, r=8, p=1, dklen=32)
