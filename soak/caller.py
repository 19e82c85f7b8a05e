"""One session's caller: makes its calls one at a time, and holds each answer against the model."""

import asyncio
import contextlib
import copy
import random
import sqlite3
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelexec import ExecutionResult
from soak import cells, outcomes, victims
from soak.disk import Disk
from soak.link import Host, Message
from soak.model import TORN, SessionModel
from soak.plan import Call, Victim
from soak.reports import FAMILIES
from soak.violation import Violation, require

TIMEOUT = 30
_SHORT_TIMEOUT = 0.2
_HISTORY_LINES = 25
_MOST_CHECKPOINTS = 3


@dataclass
class Stage:
    """What all callers share."""

    host: Host
    disk: Disk
    slack: float
    tally: Counter[str] = field(default_factory=Counter)
    doomed: set[str] = field(default_factory=set)
    """Sessions that are of no more use, and whose deletion has not been confirmed."""


class Caller:
    def __init__(self, slot: int, stage: Stage) -> None:
        self.session_id = f"session {slot}"
        self.model = SessionModel()
        self.turn = asyncio.Lock()
        self.history: deque[str] = deque(maxlen=_HISTORY_LINES)
        self._stage = stage
        self._cell_of: dict[str, int] = {}
        self._chores: set[asyncio.Task[Message]] = set()

    def harm(self, fault: str, families: Iterable[str] = FAMILIES) -> None:
        self.history.append(f"-- {fault}")
        self.model.harm(families)

    @contextlib.contextmanager
    def under(self, fault: str) -> Iterator[None]:
        self.harm(fault)
        self.model.is_under_fault = True
        yield
        self.model.is_under_fault = False
        self.harm(f"no longer: {fault}")

    async def make(self, call: Call) -> None:
        self.history.append(str(call))
        strike = call.victim and asyncio.create_task(self._strike_later(call, call.victim))
        try:
            await getattr(self, f"_{call.action}")(call)
            if strike and call.delay < 0.05:  # It lands on what the engine does just after a call.
                await strike
        except Violation as violation:
            history = "\n".join(self.history)
            raise Violation(f"{call} in {self.session_id!r}: {violation}\n\nIts last calls:\n{history}") from None
        finally:
            if strike:
                strike.cancel()

    async def _run(self, call: Call) -> None:
        began, timeout = time.monotonic(), _SHORT_TIMEOUT if call.stop in ("timeout", "freeze") else TIMEOUT
        answer = await self._ask(
            call,
            "run",
            {"code": cells.source(call), "language": call.language, "timeout": timeout, "atomic": call.atomic},
            streams=call.streams or call.stop is not None,
            cancel_after=call.delay if call.stop == "cancel" else None,
            on_begun=lambda: self._cut_short(call),
        )
        result = ExecutionResult.from_dict(answer["value"]) if "value" in answer else None
        # A freeze can miss the cell and land on its rollback, which has the limit of a start.
        since_first_output = None if call.atomic and call.stop == "freeze" else answer.get("since_first_output")
        timing = outcomes.Timing(timeout, answer.get("seconds", 0), since_first_output)
        outcomes.check_deadline(result, timing, self._stage.slack)
        if result is None:
            self.model.lose_sight_of(call)
            return
        require(result.session_id == self.session_id, f"it is a result of {result.session_id!r}")
        outcomes.check_output(call, result, answer.get("streamed"), self.model.stragglers | {call.number})
        self.model.accept(call, result, began)
        self._stage.tally.update([call.language, f"status {result.status}", f"state {result.state}"])

    async def _get(self, call: Call) -> None:
        answer = await self._ask(
            call, "get_variable", {"name": cells.mark_of(call), "default": 0, "language": call.language}
        )
        if "value" in answer:
            self.model.marks[call.family].see(int(answer["value"]))

    async def _set(self, call: Call) -> None:
        answer = await self._ask(
            call, "set_variable", {"name": cells.mark_of(call), "value": call.number, "language": call.language}
        )
        self.model.assign(call.family, call.number, surely="value" in answer)

    async def _list(self, call: Call) -> None:
        answer = await self._ask(call, "variables", {"language": call.language})
        if "value" in answer and cells.mark_of(call) not in answer["value"]:
            self.model.marks[call.family].see(0)

    async def _write(self, call: Call) -> None:
        arguments = {"path": cells.HOSTS_FILE, "content": str(call.number)}
        answer = await self._ask(call, "write_file", arguments, tolerated="LimitError" * self.model.may_be_over_disk)
        self.model.hosts_file = {call.number} | (set() if "value" in answer else self.model.hosts_file | {TORN})

    async def _read(self, call: Call) -> None:
        for subject, path in cells.CELLS_FILES.items():
            read = self._read_database if subject == "database" else self._read_file
            if (value := await read(call, path)) is not None:
                self.model.marks[subject].see(value)
        if (value := await self._read_file(call, cells.HOSTS_FILE)) is not None:
            expected, self.model.hosts_file = self.model.hosts_file, {value}
            require(value in expected, f"the host's file held {value} and not {sorted(expected)}")

    async def _read_file(self, call: Call, path: str) -> int | None:
        answer = await self._ask(call, "read_file", {"path": path}, tolerated="WorkspaceFileNotFoundError")
        if "value" in answer:
            return int(answer["value"].strip("\0") or TORN)
        return 0 if answer["error"] == "WorkspaceFileNotFoundError" else None

    async def _read_database(self, call: Call, path: str) -> int | None:
        """Returns the last row that a program would find in a copy of the database."""
        with tempfile.TemporaryDirectory() as folder:
            for name in (path, f"{path}-wal"):
                answer = await self._ask(call, "read_file", {"path": name}, tolerated="WorkspaceFileNotFoundError")
                if answer.get("error") not in (None, "WorkspaceFileNotFoundError"):
                    return None
                Path(folder, name).write_bytes(answer.get("value", "").encode("latin-1"))
            with contextlib.closing(sqlite3.connect(Path(folder, path))) as database:
                require(database.execute("pragma integrity_check").fetchone() == ("ok",), "the database is damaged")
                has_table = database.execute("select * from sqlite_schema").fetchone()
                return (has_table and database.execute("select max(n) from t").fetchone()[0]) or 0

    async def _undo(self, call: Call) -> None:
        answer = await self._ask(call, "undo", {}, tolerated="UndoError")
        if answer.get("error") != "UndoError":
            self.model.undo(surely="value" in answer)

    async def _hibernate(self, call: Call) -> None:
        await self._ask(call, "hibernate", {})

    async def _restart(self, call: Call) -> None:
        answer = await self._ask(call, "restart", {})
        self.model.harm()
        for family in FAMILIES:
            self.model.assign(family, 0, surely="value" in answer)

    async def _checkpoint(self, call: Call) -> None:
        if len(self.model.checkpoints) == _MOST_CHECKPOINTS:
            del self.model.checkpoints[oldest := next(iter(self.model.checkpoints))]
            await self._ask(call, "drop_checkpoint", {"name": oldest})
        name = f"at {call.number}"
        if "value" in (answer := await self._ask(call, "checkpoint", {"name": name})):
            self.model.checkpoint(name)
            self._cell_of[name] = answer["value"]

    async def _restore(self, call: Call) -> None:
        if name := self._some_checkpoint(call):
            self.model.restore(name, surely="value" in await self._ask(call, "restore", {"name": name}))
        else:
            await self._checkpoint(call)

    def _some_checkpoint(self, call: Call) -> str | None:
        return random.Random(call.number).choice([*self.model.checkpoints] or [None])

    async def _fork(self, call: Call) -> None:
        """Changes the original, which must not show in the fork, and goes on with the fork."""
        fork_id = f"fork {call.number}"
        at = self._some_checkpoint(call) if call.number % 2 and not self.model.is_harmed(*FAMILIES) else None
        if "value" in await self._ask(call, "fork", {"new_session_id": fork_id, "at": at}):
            original, fork = self.model, copy.deepcopy(self.model)
            if at:
                fork.restore(at, surely=True)
                fork.count_from(self._cell_of[at])
            fork.checkpoints.clear()
            await self._run(Call(call.number, call.slot, writes="text"))
            fork.share_harm_of(original)
            self.model, self.session_id, fork_id = fork, fork_id, self.session_id
            self.history.append(f"-- goes on as {self.session_id!r}")
        self._stage.doomed.add(fork_id)
        if "value" in await self._ask(call, "delete", {"session_id": fork_id}):
            self._stage.doomed.discard(fork_id)

    async def _ask(self, call: Call, method: str, arguments: Message, tolerated: str = "", **details: Any) -> Message:
        answer = await self._stage.host.ask(method, arguments, session=self.session_id, **details)
        self.history.append(f"    {_summary(answer)}")
        require("defect" not in answer, "it raised something other than a KernelExecError")
        error = answer.get("error")
        involved = FAMILIES if method in ("fork", "checkpoint", "restore", "hibernate") else [call.family]
        is_excused = error in (None, tolerated, "cancelled") or self.model.is_harmed(*involved)
        require(is_excused, f"it raised {error} for no reason")
        self._stage.tally[error or method] += 1
        return answer

    def _cut_short(self, call: Call) -> None:
        if call.stop == "interrupt":
            chore = asyncio.create_task(self._stage.host.ask("interrupt", {}, session=self.session_id))
            self._chores.add(chore)
            chore.add_done_callback(self._chores.discard)
        elif call.stop == "freeze":
            self._strike(call, "front", freeze=True)

    async def _strike_later(self, call: Call, victim: Victim) -> None:
        await asyncio.sleep(call.delay)
        self._strike(call, victim)

    def _strike(self, call: Call, victim: Victim, *, freeze: bool = False) -> None:
        workspace = self._stage.disk.store.folder(self.session_id) / "workspace"
        if found := victims.of_session(self._stage.host.pid, workspace, victim):
            process = random.Random(call.number).choice(found)
            families = victims.families_at_stake(process, victim)
            if victims.freeze(process) if freeze else victims.kill(process):
                fault = f"{'freeze' if freeze else 'kill'} {victim}"
                self.harm(f"{fault} ({process.name.decode()})", families)
                self._stage.tally[fault] += 1


def _summary(answer: Message) -> str:
    value = answer.get("value")
    if isinstance(value, dict):
        shown = {name: value[name] for name in ("output", "errors", "background_output") if value[name]}
        texts = {name: text if len(text) < 400 else f"{text[:100]}...{text[-300:]}" for name, text in shown.items()}
        return f"cell {value['execution_count']} {value['status']} {value['state']} {texts} {value['notices']}"
    return str(answer.get("defect") or f"{answer.get('error', value)!r:.100} {answer.get('message', '')}")
