"""A cell that runs whether or not anyone waits for it, for blocking and for async callers."""

from collections.abc import AsyncGenerator, Generator

from kernelexec.api.waiting import Caller, block, iterate, polls
from kernelexec.models import Event, ExecutionResult, ResultEvent
from kernelexec.operations.jobs import CancelJob, FollowJob, ListJobs, unknown_job


class AsyncJob:
    """A submitted cell, for async code. Each method has the same arguments and errors as on `Job`."""

    def __init__(self, caller: Caller, job_id: str) -> None:
        """Get a job from a session's `submit`, `job` or `jobs`, not from this constructor."""
        self._caller = caller
        self._id = job_id

    @property
    def id(self) -> str:
        """Returns the id by which `job` finds this job again."""
        return self._id

    async def wait(self, timeout: float | None = None) -> ExecutionResult | None:
        """Returns the cell's result, or None if it has not ended after `timeout` seconds."""
        for seconds in polls(timeout):
            update = await self._caller.perform(FollowJob.check(job_id=self._id, seconds=seconds))
            if update.result:
                return update.result
        return None

    async def events(self, after: int = 0, *, timeout: float | None = None) -> AsyncGenerator[Event, None]:
        """Yields the cell's events but for the first `after`, the result last."""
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


class Job:
    """A cell that runs whether or not anyone waits for it.

    Its methods raise `NotFoundError` once it has been forgotten, which is an hour after it has ended.
    """

    def __init__(self, job: AsyncJob) -> None:
        """Get a job from a session's `submit`, `job` or `jobs`, not from this constructor."""
        self._job = job

    @property
    def id(self) -> str:
        """Returns the id by which `job` finds this job again, also in another client of the same server."""
        return self._job.id

    def wait(self, timeout: float | None = None) -> ExecutionResult | None:
        """Returns the cell's result, or None if it has not ended after `timeout` seconds. It runs on either way.

        If the cell could not be run, this raises what `Session.run` would have.
        """
        return block(self._job.wait(timeout))

    def events(self, after: int = 0, *, timeout: float | None = None) -> Generator[Event, None, None]:
        """Yields the cell's events but for the first `after`, the result last. Leaving does not stop the cell.

        With `timeout`, it ends after that many seconds, with or without the result.
        """
        return iterate(self._job.events(after, timeout=timeout))

    def cancel(self) -> bool:
        """Interrupts the cell, or keeps it from running. Returns whether it had yet to end."""
        return block(self._job.cancel())

    def __repr__(self) -> str:
        return f"Job({self.id!r})"


async def find_job(caller: Caller, job_id: str) -> AsyncJob:
    """Returns a job, or raises `NotFoundError`."""
    if not (isinstance(job_id, str) and any(each.id == job_id for each in await caller.perform(ListJobs()))):
        raise unknown_job(f"{job_id!s:.100}")
    return AsyncJob(caller, job_id)


async def list_jobs(caller: Caller, *, include_finished: bool) -> list[AsyncJob]:
    """Returns a session's jobs, oldest first."""
    return [
        AsyncJob(caller, each.id) for each in await caller.perform(ListJobs()) if include_finished or not each.finished
    ]
