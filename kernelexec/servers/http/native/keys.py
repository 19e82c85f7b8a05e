"""Idempotency keys, with which a retry joins its call or gets the reply instead of doing the work again."""

import contextlib
import hashlib
import json
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from fastapi import Request

from kernelexec import background
from kernelexec.backends.execution import Execution
from kernelexec.errors import KernelExecError
from kernelexec.remote.http import protocol
from kernelexec.servers.http.native.calls import Call
from kernelexec.servers.http.refusals import SERVER_FAILED, Refusal
from kernelexec.servers.http.service import Service

Work = Callable[[], Awaitable[bytes]]

logger = logging.getLogger("kernelexec")
KEY_SECONDS = 3600
MAX_KEYS = 10_000
MAX_REPLY_BYTES = 128 * 2**20

_DROPPED = "The request with this Idempotency-Key was carried out, but its reply is no longer kept."
_RESTARTED = (
    "The server has restarted since it got the request with this Idempotency-Key. "
    "It may or may not have been carried out, and was not run again."
)


class Calls:
    """Starts calls, so that a retry joins its call or gets the reply, and does not do the work again."""

    def __init__(self, service: Service) -> None:
        self._service = service
        folder = service.state_folder
        self._keys = {scope: Keys(folder and folder / "keys" / f"{scope}.log") for scope in service.tokens.scopes}

    def find(self, scope: str, key: str) -> Call:
        if claim := self._keys[scope].find(key):
            return claim.call
        raise _unknown_call()

    async def join(self, request: Request, key: str | None) -> Call | None:
        """Returns the call that an earlier request with this key began, if there is one."""
        claim = self._keys[request.state.scope].find(key) if key else None
        if key and not claim and protocol.REJOIN_HEADER in request.headers:
            raise _unknown_call()
        if claim and claim.fingerprint != await _fingerprint(request):
            message = "This Idempotency-Key was already used for a different request."
            raise Refusal(422, message, "OptionError", reason="key_reused")
        return claim.call if claim else None

    async def begin(self, request: Request, key: str | None, work: Work, execution: Execution | None = None) -> Call:
        """Starts `work` once the caller next waits, unless there is a call to `join`."""
        scope: str = request.state.scope
        keys, fingerprint = self._keys[scope], await _fingerprint(request) if key else ""
        if earlier := await self.join(request, key):
            return earlier
        call, admission = Call(execution, has_key=bool(key)), contextlib.ExitStack()
        admission.enter_context(self._service.admit())

        async def carry_out() -> None:
            with admission:
                outcome = await _outcome_of(work, scope)
            call.finish(outcome)
            if key and isinstance(outcome, bytes):
                keys.keep(key, len(outcome))
            elif key and call.has_started:
                keys.keep(key, 0)
            elif key:
                keys.free(key)

        if key:
            keys.claim(key, fingerprint, call)
        background.start(carry_out())
        return call

    async def once(self, request: Request, key: str | None, work: Work) -> bytes:
        """Does work at most once for a key, and returns its reply. The work must change nothing if it fails."""
        return await (await self.begin(request, key, work)).reply_to(request)


def _unknown_call() -> Refusal:
    return Refusal(404, "The server has no record of a call with this key.", reason="unknown_call")


async def _fingerprint(request: Request) -> str:
    digest = hashlib.sha256(repr(request.scope["path"]).encode())
    digest.update(await request.body())
    return digest.hexdigest()


async def _outcome_of(work: Work, scope: str) -> bytes | Refusal:
    try:
        return await work()
    except Refusal as refusal:
        return refusal.copy()
    except KernelExecError as error:
        return Refusal.of(error, scope)
    except Exception:
        logger.exception("A call failed")
        return Refusal(500, SERVER_FAILED)


@dataclass
class Claim:
    fingerprint: str
    """This is the digest of the request that first had the key."""
    call: Call


class Keys:
    """One token's keys. A key outlives its reply, so that a late retry is refused rather than run."""

    def __init__(self, file: Path | None) -> None:
        """Reads any earlier keys. With a file the keys outlast the process, as saved sessions do. Replies never do."""
        self._claims: dict[str, Claim] = {}
        self._finished: OrderedDict[str, float] = OrderedDict()
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        self._log = KeyLog(file, max_lines=2 * MAX_KEYS) if file else None
        forgotten = _without_reply(_RESTARTED, "KernelError")
        for key, (moment, fingerprint) in (self._log.read() if self._log else {}).items():
            self._claims[key], self._finished[key] = Claim(fingerprint, forgotten), moment

    def find(self, key: str) -> Claim | None:
        self._forget_old()
        return self._claims.get(key)

    def claim(self, key: str, fingerprint: str, call: Call) -> None:
        self._claims[key] = Claim(fingerprint, call)
        if self._log:
            self._log.add(key, fingerprint)

    def free(self, key: str) -> None:
        """Frees the key of a call that ended with no effect."""
        del self._claims[key]
        if self._log:
            self._log.add(key, None)

    def keep(self, key: str, reply_bytes: int) -> None:
        """Keeps the key and the reply of a call that has ended, and drops the oldest replies if there are too many."""
        self._finished[key], self._sizes[key] = time.time(), reply_bytes
        self._total += reply_bytes
        while self._total > MAX_REPLY_BYTES:
            oldest, freed = self._sizes.popitem(last=False)
            self._total -= freed
            self._claims[oldest].call = _without_reply(_DROPPED, "LimitError")

    def _forget_old(self) -> None:
        while self._finished:
            key, moment = next(iter(self._finished.items()))
            if len(self._finished) <= MAX_KEYS and time.time() < moment + KEY_SECONDS:
                break
            del self._finished[key], self._claims[key]
            self._total -= self._sizes.pop(key, 0)


def _without_reply(message: str, kind: str) -> Call:
    call = Call(has_key=True)
    call.finish(Refusal(410, message, kind, reason="reply_dropped"))
    return call


class KeyLog:
    """Keeps keys in a file. A line is `[time, key, fingerprint]`, and a null fingerprint frees the key.

    It is not synced, which would slow every call: it outlasts the process, though perhaps not the machine.
    SQLite is no quicker unsynced, and then needs its write-ahead log, which fails on a `state_dir` in shared storage.
    """

    def __init__(self, file: Path, max_lines: int) -> None:
        self._file, self._older = file, file.with_suffix(".old")
        self._max_lines = max_lines
        self._lines = 0

    def read(self) -> dict[str, tuple[float, str]]:
        """Returns each key's time and fingerprint, oldest first."""
        current = _read_lines(self._file)
        self._lines = len(current)
        keys: dict[str, tuple[float, str]] = {}
        for line in (*_read_lines(self._older), *current):
            match _parse(line):
                case [float(moment), str(key), str(fingerprint)]:
                    keys.pop(key, None)
                    keys[key] = moment, fingerprint
                case [_, str(key), None]:
                    keys.pop(key, None)
        return keys

    def add(self, key: str, fingerprint: str | None) -> None:
        try:
            if self._lines >= self._max_lines:
                self._lines = 0
                self._file.replace(self._older)
            if not self._lines:
                self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._file.open("a") as file:
                # The break comes first, so that a line which a full disk cut short does not spoil the next.
                file.write("\n" + json.dumps([time.time(), key, fingerprint]))
            self._lines += 1
        except OSError as error:
            # Refusing the call would also refuse the cell that makes room on the disk.
            logger.warning("An idempotency key will not outlast a restart: %s", error.strerror)


def _read_lines(file: Path) -> list[bytes]:
    try:
        return file.read_bytes().strip().splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        logger.warning("Earlier idempotency keys cannot be read: %s", error.strerror)
        return []


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None
