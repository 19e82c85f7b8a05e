"""One token's idempotency keys. A key outlives its reply, so that a late retry is refused rather than run."""

import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from kernelexec.servers.http.native.calls import Call
from kernelexec.servers.http.native.key_log import KeyLog
from kernelexec.servers.http.refusals import Refusal

KEY_SECONDS = 3600
MAX_KEYS = 10_000
MAX_REPLY_BYTES = 128 * 2**20

_DROPPED = "The request with this Idempotency-Key was carried out, but its reply is no longer kept."
_RESTARTED = (
    "The server has restarted since it got the request with this Idempotency-Key. "
    "It may or may not have been carried out, and was not run again."
)


@dataclass
class Claim:
    fingerprint: str
    """Of the request that first had the key."""
    call: Call


class Keys:
    def __init__(self, file: Path | None) -> None:
        """With a file the keys outlast the process, as saved sessions do. Replies never do."""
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
        """For a call that ended with no effect."""
        del self._claims[key]
        if self._log:
            self._log.add(key, None)

    def keep(self, key: str, reply_bytes: int) -> None:
        """For any other call that has ended."""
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
