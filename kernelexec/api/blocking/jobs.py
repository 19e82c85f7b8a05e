"""Generated from kernelexec/api/jobs.py by scripts/build-blocking-api. Edit that, not this."""

import dataclasses
from collections.abc import Generator
from typing import Self

from kernelexec.api.waiting import Caller, polls
from kernelexec.backends.cell import Cell
from kernelexec.models import Event, ExecutionResult, ResultEvent
from kernelexec.operations.jobs import CancelJob, FollowJob


class Job:
    """A cell that runs whether or not anyone waits for it.

    Its methods raise `NotFoundError` once it has been forgotten, which is an hour after it has ended.
    """

    def __init__(self, caller: Caller, job_id: str) -> None:
        """Get a job from a session's `submit`, `job` or `jobs`, not from this constructor."""
        self._caller = caller
        self._id = job_id

    @classmethod
    def _submit(cls, caller: Caller, cell: Cell) -> Self:
        job = caller.wait(caller.session.submit_job(dataclasses.replace(cell, loop=caller.loop)))
        return cls(caller, job.id)

    @property
    def id(self) -> str:
        """Returns the id by which `job` finds this job again, also in another client of the same server."""
        return self._id

    def wait(self, timeout: float | None = None) -> ExecutionResult | None:
        """Returns the cell's result, or None if it has not ended after `timeout` seconds. It runs on either way.

        If the cell could not be run, this raises what `Session.run` would have.
        """
        for seconds in polls(timeout):
            update = self._caller.perform(FollowJob.check(job_id=self._id, seconds=seconds))
            if update.result:
                return update.result
        return None

    def events(self, after: int = 0, *, timeout: float | None = None) -> Generator[Event, None]:
        """Yields the cell's events but for the first `after`, the result last. Leaving does not stop the cell.

        With `timeout`, it ends after that many seconds, with or without the result.
        """
        for seconds in polls(timeout):
            while True:
                update = self._caller.perform(FollowJob.check(job_id=self._id, after=after, seconds=seconds))
                yield from update.events
                if update.result:
                    yield ResultEvent(result=update.result)
                    return
                after += len(update.events)
                if not update.has_more:
                    break

    def cancel(self) -> bool:
        """Interrupts the cell, or keeps it from running. Returns whether it had yet to end."""
        return self._caller.perform(CancelJob(job_id=self._id))

    def __repr__(self) -> str:
        return f"Job({self._id!r})"
