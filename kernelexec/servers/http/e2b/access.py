"""Who may reach a sandbox.

`connect` has to hand out a sandbox's tokens again, yet they should not be on disk. So they are derived from
the API key, which that call carries, and the lease holds only their digests.
"""

import base64
import functools
import hashlib
import hmac
import time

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


def is_for_sandbox(request: Request) -> bool:
    return SANDBOX_ID in request.headers or ACCESS_TOKEN in request.headers or _is_signed(request)


def admit(service: Service, request: Request) -> Lease:
    """Returns the sandbox to which a call has shown that it may go. It may be paused."""
    sandbox = (_check_signature if _is_signed(request) else _check_tokens)(service, request)
    if sandbox.scope not in service.tokens.scopes:
        raise Refusal(401, "The API key that created this sandbox is no longer accepted.")
    request.state.sandbox_id = sandbox.id
    return sandbox


def _check_tokens(service: Service, request: Request) -> Lease:
    if SANDBOX_ID in request.headers:
        sandbox = service.leases.get(KIND, request.headers[SANDBOX_ID])
    else:  # After `connect`, e2b 2.20 sends only the token.
        given = digest(request.headers[ACCESS_TOKEN])
        sandbox = next((each for each in service.leases.all_of(KIND) if _is_token(each, ACCESS_TOKEN, given)), None)
    if sandbox is None:
        raise _gone(request, request.headers.get(SANDBOX_ID, "with this token"))
    for header in _REQUIRED.get(request.scope["path"].lstrip("/").partition("/")[0], (ACCESS_TOKEN,)):
        if not _is_token(sandbox, header, digest(request.headers.get(header, ""))):
            raise Refusal(401, f"The {header} header is missing, or is not this sandbox's.")
        sandbox.memory[header] = request.headers[header]
    return sandbox


def _is_token(sandbox: Lease, header: str, given: str) -> bool:
    return hmac.compare_digest(given, sandbox.details["digests"][header])


def _is_signed(request: Request) -> bool:
    return (
        request.scope["path"] == "/files" and "signature" in request.query_params and SANDBOX_ID not in request.headers
    )


def _check_signature(service: Service, request: Request) -> Lease:
    """Checks a URL from `upload_url` or `download_url`, and returns its sandbox.

    The URL does not name its sandbox, so this tries each one whose access token has been seen since the server started.
    """
    query = request.query_params
    expiry = query.get("signature_expiration")
    if expiry is not None and not (expiry.isascii() and expiry.isdecimal() and float(expiry) >= time.time()):
        raise Refusal(401, "The signature has expired.")
    operation = "read" if request.method == "GET" else "write"
    given = query["signature"].encode()
    for sandbox in service.leases.all_of(KIND):
        if token := sandbox.memory.get(ACCESS_TOKEN):
            parts = [query.get("path", ""), operation, query.get("username", ""), token, *filter(None, [expiry])]
            expected = base64.b64encode(hashlib.sha256(":".join(parts).encode()).digest()).rstrip(b"=")
            if hmac.compare_digest(b"v1_" + expected, given):
                return sandbox
    raise Refusal(401, "The signature is not that of any running sandbox, for this path and method.")


def addressed(service: Service, request: Request) -> Lease:
    """Returns the sandbox that a call goes to. Ask after reading the body, since the sandbox may end meanwhile."""
    sandbox_id = request.state.sandbox_id
    if sandbox := service.leases.get(KIND, sandbox_id):
        if is_paused(sandbox):
            raise Refusal(502, f"The sandbox {sandbox_id} was not found running. It is paused: connect to resume it.")
        return sandbox
    raise _gone(request, sandbox_id)


def is_paused(sandbox: Lease) -> bool:
    return bool(sandbox.details.get("paused"))


def owned(service: Service, request: Request, sandbox_id: str) -> Lease:
    sandbox = service.leases.get(KIND, sandbox_id)
    if sandbox is None or sandbox.scope != request.state.scope:
        raise _not_found(sandbox_id, 404)
    return sandbox


def _gone(request: Request, sandbox_id: str) -> Refusal:
    # Only 502 makes `is_running` return False. In a Connect call, 404 would be taken for a missing file or process.
    is_502 = request.scope["path"].startswith(("/health", "/process.", "/filesystem."))
    return _not_found(sandbox_id, 502 if is_502 else 404)


def _not_found(sandbox_id: str, status: int) -> Refusal:
    return Refusal(status, f"The sandbox {sandbox_id[:100]} was not found. It may have timed out or been killed.")


@functools.lru_cache(maxsize=1024)
def _stretch(api_key: str) -> bytes:
    # With a fast hash, a sandbox's token would give away a key that a person chose.
    return hashlib.scrypt(api_key.encode(), salt=b"kernelexec e2b tokens", n=2**14, r=8, p=1, dklen=32)
