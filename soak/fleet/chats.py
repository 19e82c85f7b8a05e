"""Sessions that are called without pause, each beside a model that is built only from what its results have said.

Every cell prints a list and a file of the cells that its session has kept, and adds its own number to both.
"""

import itertools
import json
import random
import re
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelexec import ExecutionResult, KernelExecError, RemoteCodeExecutor, Session
from soak.fleet.services import LEDGER
from soak.violation import require

Cells = tuple[int, ...]

_CELL = """
with open('{ledger}/{number}', 'a') as file:
    file.write('x')
with open('cells', 'a+') as file:
    file.seek(0)
    cells = globals().get('cells', ())
    print([list(cells), list(map(int, file))])
    file.write('{number}\\n')
cells += ({number},)
del file
"""
_SAID_TO_BE_FROM = {
    "variables": r"python variables as they were after cell (\d+)",
    "file": r"files .* after cell (\d+)",
}


class Chat:
    def __init__(self, session: Session, tally: Counter[str]) -> None:
        self.failures: list[str] = []
        self._session = session
        self._tally = tally
        self._held: dict[str, list[Cells]] = {subject: [()] for subject in _SAID_TO_BE_FROM}
        """This has all that each subject has ever held, the latest last."""
        self._counts: dict[int, int] = {}
        self._in_doubt: set[int] = set()
        """These calls raised, so each may have run, and at any time."""
        self._has_just_failed = False

    def call(self, number: int) -> None:
        try:
            result = self._session.run(_CELL.format(ledger=LEDGER, number=number))
        except KernelExecError as error:
            self._in_doubt.add(number)
            self._has_just_failed = True
            self.failures.append(f"#{number}: {error!r}")
            self._tally[f"raised {type(error).__name__}"] += 1
            return
        where = f"#{number} in {self._session.session_id!r}, with {result.state} and {result.notices}"
        require(result.status == "ok", f"{where}: {result.errors}")
        for subject, found in zip(_SAID_TO_BE_FROM, map(tuple, json.loads(result.output)), strict=True):
            self._check(subject, found, result, f"{where}: its {subject}")
            self._held[subject].append((*self._sure(found), number))
        self._counts[number], self._has_just_failed = result.execution_count, False
        self._tally[f"state {result.state}"] += 1

    def _check(self, subject: str, found: Cells, result: ExecutionResult, where: str) -> None:
        held, sure, told = self._held[subject], self._sure(found), " ".join(result.notices)
        require(len(set(found)) == len(found), f"{where} has a cell twice: {found}")
        if sure == held[-1]:
            return
        require(sure in held, f"{where} never held {found}")
        self._tally[f"went back: {subject}"] += 1
        if result.state != "lost":
            # A failed call may have taken the news with it, and a host that is cut off can only warn.
            require(self._has_just_failed or "out of reach" in told, f"{where} went from {held[-1]} to {found}")
            self._tally["went back after an error or with a warning"] += 1
        elif (said := re.findall(_SAID_TO_BE_FROM[subject], told)) and found and found[-1] in self._counts:
            require(self._counts[found[-1]] == int(said[-1]), f"{where} is from cell {self._counts[found[-1]]}")

    def _sure(self, cells: Cells) -> Cells:
        return tuple(each for each in cells if each not in self._in_doubt)


class Crowd:
    """Keeps sessions busy from threads, for the length of a `with` block."""

    def __init__(self, executor: RemoteCodeExecutor, sessions: int, seed: int) -> None:
        self.tally: Counter[str] = Counter()
        self.chats = [Chat(executor.session(f"chat {seed}-{each}"), self.tally) for each in range(sessions)]
        self._numbers = itertools.count(1)
        self._done = threading.Event()
        self._progress = threading.Condition()
        self._answered: Counter[Chat] = Counter()
        self._pool = ThreadPoolExecutor(sessions)
        dice = random.Random(seed)
        self._calling = [self._pool.submit(self._keep_busy, chat, random.Random(dice.random())) for chat in self.chats]

    def __enter__(self) -> "Crowd":
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._pool.shutdown()
        for each in self._calling:
            each.result()

    def wait_for_all(self, seconds: float) -> None:
        """Returns once each session has answered a call that began after this."""
        with self._progress:
            wanted = Counter({chat: self._answered[chat] + 2 for chat in self.chats})
            is_over = self._progress.wait_for(lambda: self._done.is_set() or self._answered >= wanted, seconds)
        stuck = [chat.failures[-1:] for chat in wanted - self._answered]
        require(is_over and not self._done.is_set(), f"some sessions no longer answer: {stuck}")

    def _keep_busy(self, chat: Chat, dice: random.Random) -> None:
        try:
            while not self._done.wait(3 if dice.random() < 0.03 else dice.uniform(0, 0.5)):
                failures = len(chat.failures)
                chat.call(next(self._numbers))
                with self._progress:
                    self.tally["calls"] += 1
                    self._answered[chat] += len(chat.failures) == failures
                    self._progress.notify_all()
        finally:
            with self._progress:
                self._done.set()
                self._progress.notify_all()


def require_none_ran_twice(ledgers: Iterable[Path]) -> int:
    """Returns how many cells have run."""
    runs: Counter[str] = Counter()
    for path in (path for ledger in ledgers for path in ledger.iterdir()):
        runs[path.name] += len(path.read_text())
    require(max(runs.values()) <= 1, f"these cells ran twice: {[name for name in runs if runs[name] > 1]}")
    return len(runs)
