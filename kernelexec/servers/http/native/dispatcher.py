"""Starts calls, so that a retry joins its call or gets the reply, and does not do the work again."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Awaitable, Callable

from fastapi import Request

from kernelexec.errors import KernelExecError
from kernelexec.servers.http.native.calls import Call
from kernelexec.servers.http.native.keys import Keys
from kernelexec.servers.http.refusals import SERVER_FAILED, Refusal
from kernelexec.servers.http.service import Service

Work = Callable[[Call], Awaitable[bytes]]

logger = logging.getLogger("kernelexec")


class Dispatcher:
    def __init__(self, service: Service) -> None:
        self._service = service
        folder = service.state_dir
        self._keys = {scope: Keys(folder and folder / "keys" / f"{scope}.log") for scope in service.tokens.scopes}
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, scope: str, key: str) -> Call:
        if claim := self._keys[scope].find(key):
            return claim.call
        raise Refusal(404, "The server has no record of a call with this key.", reason="unknown_call")

    async def begin(self, request: Request, key: str | None, work: Work) -> Call:
        """Starts `work` once the caller next waits, or finds the call that an earlier request with this key began."""
        scope: str = request.state.scope
        keys, fingerprint = self._keys[scope], ""
        if key:
            fingerprint = await _fingerprint(request)
            if claim := keys.find(key):
                if claim.fingerprint != fingerprint:
                    message = "This Idempotency-Key was already used for a different request."
                    raise Refusal(422, message, "OptionError", reason="key_reused")
                return claim.call
        call, admission = Call(has_key=bool(key)), contextlib.ExitStack()
        admission.enter_context(self._service.admit())

        async def carry_out() -> None:
            with admission:
                outcome = await _outcome_of(work, call, scope)
            call.finish(outcome)
            if key and isinstance(outcome, bytes):
                keys.keep(key, len(outcome))
            elif key and call.has_started:
                keys.keep(key, 0)
            elif key:
                keys.free(key)

        if key:
            keys.claim(key, fingerprint, call)
        task = asyncio.create_task(carry_out())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return call

    async def once(self, request: Request, key: str | None, work: Callable[[], Awaitable[bytes]]) -> bytes:
        """For work that changes nothing if it fails."""
        return await (await self.begin(request, key, lambda _: work())).reply_to(request)


async def _fingerprint(request: Request) -> str:
    digest = hashlib.sha256(repr(request.scope["path"]).encode())
    digest.update(await request.body())
    return digest.hexdigest()


async def _outcome_of(work: Work, call: Call, scope: str) -> bytes | Refusal:
    try:
        return await work(call)
    except Refusal as refusal:
        return refusal.copy()
    except KernelExecError as error:
        return Refusal.of(error, scope)
    except Exception:
        logger.exception("A call failed")
        return Refusal(500, SERVER_FAILED)
