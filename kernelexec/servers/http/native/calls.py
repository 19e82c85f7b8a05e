"""Work that can outlast its request, so that a retry joins it or gets its reply, and does not do it again."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterator

from fastapi import Request

from kernelexec.errors import KernelExecError
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service, while_connected
from kernelexec.servers.tokens import scoped_session_id

KEY_SECONDS = 3600
MAX_KEYS_PER_TOKEN = 10_000
MAX_REPLY_BYTES_PER_TOKEN = 128 * 2**20
MAX_BACKLOG_BYTES = 16 * 2**20

logger = logging.getLogger("kernelexec")


class Backlog:
    """The events that one client has yet to read."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._lines = bytearray()

    def add(self, line: bytes) -> None:
        # A reader that is this far behind misses events. The result still has the cell's output.
        if len(self._lines) < MAX_BACKLOG_BYTES:
            self._lines += line + b"\n"
            self.changed.set()

    def take(self) -> bytes:
        lines, self._lines = bytes(self._lines), bytearray()
        self.changed.clear()
        return lines


class Call:
    def __init__(self, *, has_key: bool) -> None:
        self.outcome: bytes | Refusal | None = None
        self.finished = asyncio.Event()
        self.has_started = False
        """Whether it may have had effects. If not, a retry after an error starts afresh."""
        self.stop: Callable[[bool], None] | None = None
        """Stops its cell, and is told whether anyone may still read the result."""
        self._has_key = has_key
        self._backlogs: list[Backlog] = []

    def publish(self, line: bytes) -> None:
        for backlog in self._backlogs:
            backlog.add(line)

    def finish(self, outcome: bytes | Refusal) -> None:
        self.outcome, self.stop = outcome, None
        self.finished.set()
        for backlog in self._backlogs:
            backlog.changed.set()

    @contextlib.contextmanager
    def attended(self, backlog: Backlog | None = None) -> Iterator[None]:
        """Goes around a client's wait. Without a key nobody can come back for the result, so leaving stops it."""
        if backlog:
            self._backlogs.append(backlog)
        try:
            yield
        finally:
            if backlog:
                self._backlogs.remove(backlog)
            if self.stop and not self._has_key:
                self.stop(False)

    async def reply_to(self, request: Request) -> bytes:
        with self.attended():
            await while_connected(request, self.finished.wait())
        return self.reply()

    def reply(self) -> bytes:
        if isinstance(self.outcome, Refusal):
            raise _copy(self.outcome)
        assert self.outcome is not None
        return self.outcome


Work = Callable[[Call], Awaitable[bytes]]


class _Keys:
    """One token's. A key outlives its reply, so that a late retry is refused rather than run."""

    def __init__(self) -> None:
        self.calls: dict[str, tuple[bytes, Call]] = {}
        self._finished: OrderedDict[str, float] = OrderedDict()
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0

    def keep(self, key: str, size: int) -> None:
        self._finished[key], self._sizes[key] = time.monotonic(), size
        self._total += size
        while self._total > MAX_REPLY_BYTES_PER_TOKEN:
            oldest, freed = self._sizes.popitem(last=False)
            self._total -= freed
            dropped = Call(has_key=True)
            message = "The request with this Idempotency-Key was carried out, but its reply is no longer kept."
            dropped.finish(Refusal(410, message, "LimitError", reason="reply_dropped"))
            self.calls[oldest] = self.calls[oldest][0], dropped

    def forget_old(self) -> None:
        while self._finished:
            key, moment = next(iter(self._finished.items()))
            if len(self._finished) <= MAX_KEYS_PER_TOKEN and time.monotonic() < moment + KEY_SECONDS:
                break
            del self._finished[key], self.calls[key]
            self._total -= self._sizes.pop(key, 0)


class Calls:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._keys: defaultdict[str, _Keys] = defaultdict(_Keys)
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, scope: str, key: str) -> Call | None:
        known = self._keys[scope].calls.get(key)
        return known[1] if known else None

    async def begin(self, request: Request, key: str | None, work: Work) -> Call:
        """Starts `work` once the caller next waits, or finds the call that an earlier request with this key began."""
        scope: str = request.state.scope
        keys, fingerprint = self._keys[scope], b""
        if key:
            fingerprint = await _fingerprint(request)
            keys.forget_old()
            if known := keys.calls.get(key):
                if known[0] != fingerprint:
                    message = "This Idempotency-Key was already used for a different request."
                    raise Refusal(422, message, "OptionError", reason="key_reused")
                return known[1]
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
                del keys.calls[key]

        if key:
            keys.calls[key] = fingerprint, call
        task = asyncio.create_task(carry_out())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return call

    async def once(self, request: Request, key: str | None, work: Callable[[], Awaitable[bytes]]) -> bytes:
        """For work that changes nothing if it fails."""
        return await (await self.begin(request, key, lambda _: work())).reply_to(request)


async def _fingerprint(request: Request) -> bytes:
    digest = hashlib.sha256(repr(request.scope["path"]).encode())
    digest.update(await request.body())
    return digest.digest()


async def _outcome_of(work: Work, call: Call, scope: str) -> bytes | Refusal:
    try:
        return await work(call)
    except Refusal as refusal:
        return _copy(refusal)
    except KernelExecError as error:
        outcome = Refusal.of(error)
        outcome.message = outcome.message.replace(scoped_session_id(scope, ""), "")
        return outcome
    except Exception:
        logger.exception("A call failed")
        return Refusal(500, "The server failed. Its log says where.")


def _copy(refusal: Refusal) -> Refusal:
    """One that is kept must have no traceback, which would hold on to the request's body."""
    return Refusal(refusal.status, refusal.message, refusal.kind, **refusal.details)
