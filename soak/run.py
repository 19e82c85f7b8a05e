"""A whole run: hands out the plan's calls, brings about its upheavals, and looks for leftovers."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from dataclasses import dataclass

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from soak import cells, leftovers, plan, victims
from soak.caller import TIMEOUT, Caller, Stage
from soak.disk import Disk
from soak.link import Host
from soak.plan import Call, Upheaval
from soak.violation import Violation, require

CALLS_AT_ONCE = 8
_FULL_DISK_CALLS = 40
_LEFTOVER_SECONDS = 10


@dataclass(frozen=True)
class Settings:
    seed: int
    calls: int
    sessions: int
    minutes: float
    slack: float
    load: int
    no_preload: bool = False


async def soak(settings: Settings, disk: Disk) -> Counter[str]:
    """Returns a count of what happened, or raises `Violation`."""
    system.adopt_orphans()
    stage = Stage(await _start_host(settings, disk), disk, settings.slack)
    run = _Run(settings, stage)
    try:
        async with asyncio.timeout(settings.minutes * 60), asyncio.TaskGroup() as calls:
            await run.perform(calls)
    except* Violation as violations:
        raise violations.exceptions[0] from None
    except* TimeoutError:
        waiting = "".join(f"\n{each.session_id}: {each.history[-1]}" for each in run.callers if each.turn.locked())
        progress = f"{stage.tally['calls']} of {settings.calls} calls"
        raise Violation(f"time ran out after {settings.minutes:g} minutes and {progress}{waiting}") from None
    finally:
        await stage.host.end(kill=True)
        processes.end_descendants()
    return stage.tally


async def _start_host(settings: Settings, disk: Disk) -> Host:
    limits = {"max_memory": cells.MAX_MEMORY, "max_disk": cells.MAX_DISK, "max_output": cells.MAX_OUTPUT}
    # Each fork is one session too many, so another is evicted.
    options = {"state_dir": str(disk.store.path), "timeout": TIMEOUT, "max_sessions": settings.sessions, **limits}
    options |= {"preload": []} if settings.no_preload else {}
    return await Host.start(options, disk.temporary)


def _under(fault: str, callers: list[Caller]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for caller in callers:
        stack.enter_context(caller.under(fault))
    return stack


class _Run:
    def __init__(self, settings: Settings, stage: Stage) -> None:
        self.callers = [Caller(slot, stage) for slot in range(settings.sessions)]
        self._settings = settings
        self._stage = stage
        self._steps = plan.make(settings.seed, settings.calls, settings.sessions)
        self._dice = random.Random(settings.seed)
        self._lanes = asyncio.Semaphore(CALLS_AT_ONCE)
        self._under_way: set[asyncio.Task[None]] = set()
        self._patience = _LEFTOVER_SECONDS + settings.slack

    async def perform(self, calls: asyncio.TaskGroup) -> None:
        self._calls = calls
        for step in self._steps:
            await self._take(step)
        # One more look at everything, so that no loss goes unseen.
        number = self._settings.calls
        for slot in range(self._settings.sessions):
            for language in plan.languages_of(slot):
                await self._begin(Call(number := number + 1, slot, language=language))
            await self._begin(Call(number := number + 1, slot, "read"))
        await self._drain()
        await self._delete_everything()

    async def _take(self, step: Call | Upheaval) -> None:
        if isinstance(step, Call):
            await self._begin(step)
            return
        self._stage.tally[step] += 1
        if step == "kill template":
            for template in victims.templates(self._stage.host.pid):
                victims.kill_template(template)
        elif step == "fill disk":
            await self._fill_disk()
        else:
            await self._replace_host(kill=step == "kill host")

    async def _begin(self, call: Call) -> None:
        async def make() -> None:
            async with self.callers[call.slot].turn:
                await self.callers[call.slot].make(call)
            self._stage.tally["calls"] += 1
            self._lanes.release()

        await self._lanes.acquire()
        self._require_no_complaints()
        task = self._calls.create_task(make())
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
        if call.number % 20 == 0:
            victims.reap_orphans(sparing=self._stage.host.pid)

    async def _drain(self) -> None:
        while self._under_way:
            await asyncio.wait(self._under_way)

    async def _fill_disk(self) -> None:
        put_off: list[Upheaval] = []
        with _under("the disk is full", self.callers):
            with self._stage.disk.filled(spare_bytes=self._dice.choice([0, 0, 2**14, 2**18])):
                for step in itertools.islice(self._steps, _FULL_DISK_CALLS):
                    await self._begin(step) if isinstance(step, Call) else put_off.append(step)
            await self._drain()
        for step in put_off:
            await self._take(step)

    async def _replace_host(self, *, kill: bool) -> None:
        """Calls are under way meanwhile. A host that closes may cost only those calls' sessions anything."""
        await asyncio.sleep(0)  # The call that was begun last takes its turn.
        hit = [each for each in self.callers if kill or each.turn.locked()]
        with _under("the host is killed" if kill else "the host closes", hit):
            await self._end_host(kill=kill)
        self._stage.host = await _start_host(self._settings, self._stage.disk)

    async def _end_host(self, *, kill: bool) -> None:
        host, disk = self._stage.host, self._stage.disk
        if not kill:
            closed = await host.ask("close", {})
            require("value" in closed, f"closing the executor failed: {closed}")
            await self._drain()
            await self._require_none("processes of a closed executor", lambda: leftovers.processes(host.pid))
            await self._require_none("descriptors of a closed executor", self._descriptors)
            await self._require_none("temporary files", lambda: leftovers.files(disk.temporary))
        exit_code = await host.end(kill=kill)
        await self._drain()
        self._require_no_complaints()
        require(kill or exit_code == 0, f"the host exited with code {exit_code}")
        await self._require_none("processes of a host that has ended", lambda: leftovers.processes(host.pid))

    async def _delete_everything(self) -> None:
        host, disk = self._stage.host, self._stage.disk
        session_ids = [each.session_id for each in self.callers]
        for session_id in self._stage.doomed:
            await host.ask("delete", {"session_id": session_id})
        await self._require_none("values in transit", lambda: leftovers.parcels(disk.temporary))
        for session_id in session_ids:
            answer = await host.ask("hibernate", {}, session=session_id)
            require("value" in answer, f"{session_id!r} could not hibernate: {answer}")
        await self._require_none("saved files", lambda: leftovers.saved_files(disk.store, session_ids))
        await self._require_none("kernels", lambda: leftovers.processes(host.pid, but_templates=True))
        await self._require_none("kernels' folders", lambda: leftovers.files(disk.temporary, "*/kernel-*"))
        for session_id in session_ids:
            await host.ask("delete", {"session_id": session_id})
        await self._end_host(kill=False)
        await self._require_none("deleted sessions", lambda: leftovers.saved_files(disk.store, []))

    async def _descriptors(self) -> list[str]:
        return list((await self._stage.host.ask("descriptors", {}))["value"])

    async def _require_none(self, what: str, find: leftovers.Finder) -> None:
        await leftovers.require_none(what, find, self._patience)

    def _require_no_complaints(self) -> None:
        require(not self._stage.host.complaints, f"the host wrote to stderr:\n{self._stage.host.complaints}")
