"""Generated from kernelexec/api/long_cells.py by scripts/build-blocking-api. Edit that, not this."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from kernelexec.api.blocking.jobs import Job
from kernelexec.api.blocking.sessions import Session
from kernelexec.api.long_cells import _ADVICE, _MOST_REMEMBERED, _SHOWN_CHARACTERS, _STOP_SECONDS, StillRunning, Told
from kernelexec.errors import KernelExecError, NotFoundError, OptionError
from kernelexec.models import ExecutionResult, ResultEvent, TextEvent
from kernelexec.operations.jobs import CancelJob
from kernelexec_kernel.text import BoundedText


class LongCells:
    """Runs a model's cells as jobs. A session's job is found again by any process that reaches the session."""

    def __init__(self, session: Session, answer_after: float, told: Told) -> None:
        self._session = session
        self._caller = session._caller
        self._answer_after = answer_after
        self._told = told

    def serve(self, action: str, code: str, language: str, options: dict[str, Any]) -> dict[str, Any] | StillRunning:
        """Runs, waits for or stops a cell. The `options` and the result are those of `execute`."""
        callbacks = {name: options.pop(f"on_{name}", None) for name in ("stdout", "stderr")}
        session, earlier = self._caller.session, []
        if action == "run":
            earlier = self._take_untold()
            cell = self._caller.call(lambda: session.owner.cell(code, language, **options))
            job = Job._submit(self._caller, cell)
        else:
            job = self._latest()
        if action == "stop":
            job.cancel()
        try:
            outcome = self._follow(job, _STOP_SECONDS if action == "stop" else self._answer_after, callbacks)
        except BaseException:
            if action == "run":  # As with any call that is given up, since the model was never told of it.
                with contextlib.suppress(KernelExecError):
                    session.perform(CancelJob(job_id=job.id))
            raise
        if isinstance(outcome, StillRunning):
            return StillRunning("\n".join([*earlier, outcome.text]))
        return outcome.model_copy(update={"notices": [*earlier, *outcome.notices]}).to_dict()

    def _take_untold(self) -> list[str]:
        """Refuses new code while earlier code runs. Returns what the model has missed of a cell that has ended."""
        if self._session.jobs():
            raise OptionError(f"This code was not run, because earlier code is still running. {_ADVICE}")
        job_id, _ = self._told.pop(self._session.session_id, (None, 0))
        with contextlib.suppress(NotFoundError):
            if job_id and (result := Job(self._caller, job_id).wait(0)):
                return [f"The earlier code that was still running has ended:\n{result.to_text(_SHOWN_CHARACTERS)}"]
        return []

    def _latest(self) -> Job:
        if jobs := self._session.jobs(include_finished=True):
            return jobs[-1]
        raise OptionError("No code is running. Send code to run.")

    def _follow(
        self, job: Job, seconds: float, callbacks: Mapping[str, Callable[[str], object] | None]
    ) -> ExecutionResult | StillRunning:
        session_id, output = self._session.session_id, BoundedText(_SHOWN_CHARACTERS)
        told_of, seen = self._told.pop(session_id, (None, 0))
        seen = seen if told_of == job.id else 0
        heading = "Its output since the last answer" if seen else "Its output so far"
        with contextlib.closing(job.events(seen, timeout=seconds)) as events:
            for event in events:
                if isinstance(event, ResultEvent):
                    return event.result
                seen += 1
                if isinstance(event, TextEvent):
                    output.add(event.text)
                    if callback := callbacks[event.type]:
                        self._caller.notify(callback, event.text)
        self._told[session_id] = job.id, seen
        if len(self._told) > _MOST_REMEMBERED:
            del self._told[next(iter(self._told))]
        text = output.render()
        shown = f"\n{heading}:\n{text}" if text else ""
        return StillRunning(f"The code is still running. {_ADVICE}{shown}")
