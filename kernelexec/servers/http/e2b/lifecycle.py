"""A sandbox's timeout, at which it ends or pauses. To pause is to hibernate its sessions."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from pydantic import BaseModel

from kernelexec import background
from kernelexec.errors import KernelExecError
from kernelexec.servers.http.e2b import access
from kernelexec.servers.http.leases import MAX_LEASE_SECONDS, Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

DEFAULT_TIMEOUT = 300

logger = logging.getLogger("kernelexec")


class AutoPause(BaseModel):
    """What a sandbox that pauses at its timeout has in its lease, as the detail `auto_pause`."""

    keeps_memory: bool
    resumes_for: int | None
    """A call resumes it for this many seconds. With None, only `connect` does."""


def auto_pause_of(sandbox: Lease) -> AutoPause | None:
    saved = sandbox.details.get("auto_pause")
    return AutoPause(**saved) if saved else None


def set_timeout(sandbox: Lease, seconds: float) -> None:
    sandbox.expire_in(seconds)
    if sandbox.expires and auto_pause_of(sandbox):
        sandbox.details["pauses"] = sandbox.expires
        sandbox.expires += MAX_LEASE_SECONDS  # So it is also kept if no server runs at its timeout.


def end_of(sandbox: Lease) -> float:
    """Returns when a running sandbox times out, or a paused one is deleted."""
    return float(sandbox.details.get("pauses") or sandbox.expires or 0)


def resume(service: Service, sandbox: Lease, seconds: float) -> None:
    """Lets a sandbox run for at least so long. Each of its sessions wakes when it is next needed."""
    if sandbox.details.pop("paused", False) or end_of(sandbox) < time.time() + seconds:
        set_timeout(sandbox, seconds)
    service.leases.save(sandbox)


def resume_for_call(service: Service, sandbox: Lease) -> None:
    """Resumes a paused sandbox, if its owner asked that calls do."""
    if access.is_paused(sandbox) and (wanted := auto_pause_of(sandbox)) and wanted.resumes_for:
        resume(service, sandbox, wanted.resumes_for)


@contextlib.contextmanager
def in_use(sandbox: Lease) -> Iterator[None]:
    """Goes around a call to a sandbox, until its response has ended."""
    sandbox.memory["calls"] = sandbox.memory.get("calls", 0) + 1
    try:
        yield
    finally:
        sandbox.memory["calls"] -= 1


async def pause(service: Service, sandbox: Lease, *, keep_memory: bool) -> None:
    """Pauses a running sandbox. If that fails, it goes on running."""
    seconds_left = end_of(sandbox) - time.time()
    with service.admit():
        try:
            _mark_paused(service, sandbox)
            await _hibernate(service, sandbox, keep_memory)
        except BaseException:
            if not sandbox.has_expired:
                resume(service, sandbox, seconds_left)
            raise


def pause_timed_out(service: Service) -> None:
    """Begins to pause each sandbox that is due."""
    for sandbox in service.leases.all_of(access.KIND):
        if "pauses" not in sandbox.details or end_of(sandbox) > time.time() or service.is_stopping:
            continue
        wanted = auto_pause_of(sandbox)
        # A pause would end the call's command, only for the next call to resume the sandbox.
        if wanted and not (wanted.resumes_for and sandbox.memory.get("calls")):
            with _logging_failure():
                _mark_paused(service, sandbox)
            background.start(_hibernate_unasked(service, sandbox, wanted.keeps_memory))


def _mark_paused(service: Service, sandbox: Lease) -> None:
    """Comes before the hibernation, so that no further call wakes the sessions."""
    sandbox.details["paused"] = True
    sandbox.details.pop("pauses", None)
    sandbox.expire_in(MAX_LEASE_SECONDS)
    service.leases.save(sandbox)


async def _hibernate(service: Service, sandbox: Lease, keep_memory: bool) -> None:
    async def restart(session_id: str) -> None:
        async with service.kernel_of(sandbox, session_id) as session:
            await session.restart()

    session_ids = [*sandbox.extra_sessions, sandbox.id]
    if not keep_memory:  # All at once, so that none comes after the calls of a client that has resumed it.
        await asyncio.gather(*map(restart, session_ids))
    for session_id in session_ids:
        if access.is_paused(sandbox):  # A client may have resumed it meanwhile.
            await service.session(sandbox.scope, session_id).hibernate()


async def _hibernate_unasked(service: Service, sandbox: Lease, keep_memory: bool) -> None:
    with _logging_failure():
        await _hibernate(service, sandbox, keep_memory)


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except (KernelExecError, Refusal) as error:
        logger.warning("A sandbox that paused at its timeout could not be saved: %s", type(error).__name__)
