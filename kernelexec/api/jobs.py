"""A cell that runs whether or not anyone waits for it."""

import dataclasses
from collections.abc import AsyncGenerator
from typing import Self

from kernelexec.api.waiting import AsyncCaller, polls
from kernelexec.backends.cell import Cell
from kernelexec.models import Event, ExecutionResult, ResultEvent
from kernelexec.operations.jobs import CancelJob, FollowJob


class AsyncJob:
    """A cell that runs whether or not anyone waits for it.

    Its methods raise `NotFoundError` once it has been forgotten, which is an hour after it has ended.
    """

    def __init__(self, caller: AsyncCaller, job_id: str) -> None:
        """Get a job from a session's `submit`, `job` or `jobs`, not from this constructor."""
        self._caller = caller
        self._id = job_id

    @classmethod
    async def _submit(cls, caller: AsyncCaller, cell: Cell) -> Self:
        job = await caller.wait(caller.session.submit_job(dataclasses.replace(cell, loop=caller.loop)))
        return cls(caller, job.id)

    @property
    def id(self) -> str:
        """Returns the id by which `job` finds this job again, also in another client of the same server."""
        return self._id

    async def wait(self, timeout: float | None = None) -> ExecutionResult | None:
        """Returns the cell's result, or None if it has not ended after `timeout` seconds. It runs on either way.

        If the cell could not be run, this raises what `Session.run` would have.
        """
        for seconds in polls(timeout):
            update = await self._caller.perform(FollowJob.check(job_id=self._id, seconds=seconds))
            if update.result:
                return update.result
        return None

    async def events(self, after: int = 0, *, timeout: float | None = None) -> AsyncGenerator[Event, None]:
        """Yields the cell's events but for the first `after`, the result last. Leaving does not stop the cell.

        With `timeout`, it ends after that many seconds, with or without the result.
        """
        for seconds in polls(timeout):
            while True:
                update = await self._caller.perform(FollowJob.check(job_id=self._id, after=after, seconds=seconds))
                for event in update.events:
                    yield event
                if update.result:
                    yield ResultEvent(result=update.result)
                    return
                after += len(update.events)
                if not update.has_more:
                    break

    async def cancel(self) -> bool:
        """Interrupts the cell, or keeps it from running. Returns whether it had yet to end."""
        return await self._caller.perform(CancelJob(job_id=self._id))

    def __repr__(self) -> str:
        return f"AsyncJob({self._id!r})"
