"""A sandbox's lease and sessions: making them, giving them their options, and forking them."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Request, Response

from kernelexec.api.sessions import AsyncSession
from kernelexec.operations.state import Configure
from kernelexec.servers.http.e2b import access, lifecycle
from kernelexec.servers.http.e2b.paths import HOME
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

MAX_PAGE_SIZE = 100
_FORK_SECONDS = 3600


def new_lease(request: Request, details: dict[str, Any], seconds: float) -> Lease:
    sandbox = Lease(kind=access.KIND, id=secrets.token_hex(10), scope=request.state.scope)
    digests = {name: access.digest(token) for name, token in access.issue_tokens(request, sandbox.id).items()}
    sandbox.details = details | {"digests": digests, "contexts": {}, "directories": {}}
    lifecycle.set_timeout(sandbox, seconds)
    return sandbox


def running(service: Service, request: Request, sandbox_id: str) -> Lease:
    """Returns a sandbox of the caller's that is not paused."""
    if access.is_paused(sandbox := access.owned(service, request, sandbox_id)):
        raise Refusal(409, "The sandbox is paused. Connect to it, which resumes it.")
    return sandbox


def first_page(leases: list[Lease], limit: int, response: Response) -> list[Lease]:
    """Returns the leases that fit in a response, and tells the client where to go on."""
    shown = leases[: min(limit, MAX_PAGE_SIZE)]
    if len(leases) > len(shown):
        response.headers["X-Next-Token"] = repr(shown[-1].created)
    return shown


def cwd_of(sandbox: Lease, session_id: str) -> str:
    return str(sandbox.details.get("directories", {}).get(session_id, HOME))


async def configure(service: Service, sandbox: Lease, session_id: str) -> None:
    """Gives one of a sandbox's sessions its options. This makes the session, if nothing has yet."""
    options = {"env": sandbox.details["env"], "network": sandbox.details.get("network")}
    options["cwd"] = cwd_of(sandbox, session_id)
    await service.perform(service.handle(sandbox.scope, session_id), Configure.check(options=options))


@contextlib.asynccontextmanager
async def kernel_of(service: Service, sandbox: Lease, session_id: str) -> AsyncIterator[AsyncSession]:
    """Goes around admitted work that needs the kernel of one of a sandbox's sessions."""
    async with service.kernel_of(sandbox, session_id) as session:
        await configure(service, sandbox, session_id)  # A session that has expired comes back without its options.
        yield session


async def fork(service: Service, parent: Lease, forks: Sequence[Lease], seconds: float) -> None:
    """Stores new leases, each with a fork of the parent's session and `seconds` to live. A failure leaves none."""
    if parent.extra_sessions:
        raise Refusal(400, "A sandbox with code contexts of its own cannot be copied. Remove them first.")
    with service.admit():
        try:
            for each in forks:
                lifecycle.set_timeout(each, _FORK_SECONDS)  # Its own time starts once it can be used.
                service.leases.save(each)
            async with kernel_of(service, parent, parent.id) as session:
                await session.fork_many([each.session_ids[0] for each in forks])
        except BaseException:
            await service.end(*forks)
            raise
    for each in forks:
        lifecycle.set_timeout(each, seconds)
        service.leases.save(each)
