"""Answers a model while its cell is still running, and lets it wait for the cell or stop it."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelexec.api.jobs import AsyncJob, list_jobs
from kernelexec.api.waiting import Caller
from kernelexec.errors import KernelExecError, NotFoundError, OptionError
from kernelexec.models import ExecutionResult, ResultEvent, TextEvent
from kernelexec.operations.jobs import CancelJob
from kernelexec_kernel.text import BoundedText

_ADVICE = 'Call again with action "wait" to go on waiting, or "stop" to interrupt it.'
_SHOWN_CHARACTERS = 4000
_STOP_SECONDS = 10
_MOST_REMEMBERED = 10_000


@dataclass(frozen=True)
class StillRunning:
    """What to tell a model whose cell has not ended."""

    text: str


class LongCells:
    """Runs a model's cells as jobs. A session's job is found again by any process that reaches the session."""

    def __init__(self, answer_after: float) -> None:
        self._answer_after = answer_after
        self._told: dict[str, tuple[str, int]] = {}
        """This has each session's job whose result the model has yet to get, and how many events it has seen."""

    async def serve(
        self, caller: Caller, action: str, code: str, language: str, options: dict[str, Any]
    ) -> ExecutionResult | StillRunning:
        """Runs, waits for or stops a cell. `options` are those of `execute`."""
        callbacks = {name: options.pop(f"on_{name}", None) for name in ("stdout", "stderr")}
        session, earlier = caller.session, []
        if action == "run":
            earlier = await self._take_untold(caller)
            cell = await caller.call(lambda: session.owner.cell(code, language, **options))
            cell.loop = caller.loop
            job = AsyncJob(caller, (await caller.wait(session.submit_job(cell))).id)
        else:
            job = await self._latest(caller)
        if action == "stop":
            await job.cancel()
        try:
            outcome = await self._follow(
                caller, job, _STOP_SECONDS if action == "stop" else self._answer_after, callbacks
            )
        except BaseException:
            if action == "run":  # As with any call that is given up, since the model was never told of it.
                with contextlib.suppress(KernelExecError):
                    session.perform(CancelJob(job_id=job.id))
            raise
        if isinstance(outcome, StillRunning):
            return StillRunning("\n".join([*earlier, outcome.text]))
        return outcome.model_copy(update={"notices": [*earlier, *outcome.notices]})

    async def _take_untold(self, caller: Caller) -> list[str]:
        """Refuses new code while earlier code runs. Returns what the model has missed of a cell that has ended."""
        if await list_jobs(caller, include_finished=False):
            raise OptionError(f"This code was not run, because earlier code is still running. {_ADVICE}")
        job_id, _ = self._told.pop(caller.session.session_id, (None, 0))
        with contextlib.suppress(NotFoundError):
            if job_id and (result := await AsyncJob(caller, job_id).wait(0)):
                return [f"The earlier code that was still running has ended:\n{result.to_text(_SHOWN_CHARACTERS)}"]
        return []

    async def _latest(self, caller: Caller) -> AsyncJob:
        if jobs := await list_jobs(caller, include_finished=True):
            return jobs[-1]
        raise OptionError("No code is running. Send code to run.")

    async def _follow(
        self, caller: Caller, job: AsyncJob, seconds: float, callbacks: Mapping[str, Callable[[str], object] | None]
    ) -> ExecutionResult | StillRunning:
        session_id, output = caller.session.session_id, BoundedText(_SHOWN_CHARACTERS)
        told_of, seen = self._told.pop(session_id, (None, 0))
        seen = seen if told_of == job.id else 0
        heading = "Its output since the last answer" if seen else "Its output so far"
        async with contextlib.aclosing(job.events(seen, timeout=seconds)) as events:
            async for event in events:
                if isinstance(event, ResultEvent):
                    return event.result
                seen += 1
                if isinstance(event, TextEvent):
                    output.add(event.text)
                    returned = callback(event.text) if (callback := callbacks[event.type]) else None
                    if inspect.isawaitable(returned) and caller.loop:
                        await returned
        self._told[session_id] = job.id, seen
        if len(self._told) > _MOST_REMEMBERED:
            del self._told[next(iter(self._told))]
        text = output.render()
        return StillRunning(f"The code is still running. {_ADVICE}" + f"\n{heading}:\n{text}" * bool(text))
