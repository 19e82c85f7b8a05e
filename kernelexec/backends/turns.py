"""The queue of a session's calls, and the order in which they run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from kernelexec import background
from kernelexec.errors import ClosedError
from kernelexec.operations.base import Access


class Turn:
    """Lets in one call at a time, in the order of arrival.

    While the holder shares its turn, as a running cell does, the calls that may run beside it are let in as guests,
    one at a time. The next holder waits for the last guest.
    """

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[bool], Access] = {}
        """Each future's result says whether its call was let in as a guest."""
        self._is_held = self._is_shared = self._has_guest = False

    @contextlib.asynccontextmanager
    async def take(self, access: Access = "in_turn") -> AsyncIterator[None]:
        """Waits to be let in, as the holder or as a guest."""
        admitted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting[admitted] = access
        self._admit()
        try:
            if not admitted.done():
                await asyncio.shield(admitted)
            yield
        finally:
            if not admitted.done():
                del self._waiting[admitted]
            elif admitted.result():
                self._has_guest = False
            else:
                self._is_held = self._is_shared = False
            self._admit()

    def share(self, is_shared: bool = True) -> None:
        """Opens the present holder's turn to guests, or closes it to new ones."""
        self._is_shared = is_shared and self._is_held
        self._admit()

    def _admit(self) -> None:
        if self._has_guest or (self._is_held and not self._is_shared):
            return
        for waiter, access in self._waiting.items():
            if access == "beside_cell" or not self._is_held:
                del self._waiting[waiter]
                waiter.set_result(self._is_held)
                self._has_guest, self._is_held = self._is_held, True
                return
            if access == "barrier":
                return


@dataclass(eq=False)
class Queue:
    """The calls that one session has in a pool, whether the session is in this process or in another."""

    session_id: str
    turn: Turn = field(default_factory=Turn, kw_only=True)
    callers: int = field(default=0, kw_only=True)
    closed: bool = field(default=False, kw_only=True)
    """This is set once the session has left its pool. The calls that still wait are refused."""
    _timer: asyncio.TimerHandle | None = field(default=None, init=False)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Counts a caller during the block."""
        self.callers += 1
        try:
            yield
        finally:
            self.callers -= 1

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"Session {self.session_id!r} was closed")

    def set_timer(self, seconds: float, callback: Callable[[], object]) -> None:
        """Has `callback` called later, in place of any earlier one."""
        self.cancel_timer()
        self._timer = background.get_loop().call_later(seconds, callback)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
