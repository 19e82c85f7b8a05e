"""The operations on jobs. A job may be waiting for its session to open, so the pool answers these itself."""

from typing import Annotated, Any, Generic

from pydantic import Field

from kernelexec.errors import NotFoundError
from kernelexec.kernel import messages
from kernelexec.models.base import Binary
from kernelexec.models.jobs import JobInfo, JobUpdate, ToolAnswer, ToolCall
from kernelexec.operations.base import Id, Operation, PollSeconds, Position, R, Route
from kernelexec.options import CellOptions, Seconds
from kernelexec.tools import ToolDescription

ToolDescriptions = Annotated[list[ToolDescription], Field(max_length=1000)]


class _OfJobs(Operation[R], Generic[R]):
    access = "at_once"
    performer = "jobs"
    is_idempotent = True
    needs_kernel = creates_session = takes_options = False


class Submit(_OfJobs[JobInfo], CellOptions):
    """Queues a cell, which runs whether or not anyone waits for it."""

    route = Route("POST", "/jobs", None)
    is_idempotent = False
    needs_kernel = creates_session = takes_options = True

    code: str
    language: str = "python"
    input_files: dict[str, Binary] = Field(default_factory=dict)
    default_timeout: Seconds | None = None
    """This is the client's timeout, for a session that has none of its own."""
    tools: ToolDescriptions = Field(default_factory=list)
    """The client answers calls to these functions."""


class ListJobs(_OfJobs[list[JobInfo]]):
    """Lists the jobs that are waiting, running or have ended lately, oldest first."""

    route = Route("GET", "/jobs", "jobs")

    def result_without_session(self, session_id: str) -> list[JobInfo]:
        return []


class _OnJob(_OfJobs[R], Generic[R]):
    job_id: Id

    def result_without_session(self, session_id: str) -> R:
        raise unknown_job(self.job_id)


class FollowJob(_OnJob[JobUpdate]):
    """Returns a job's events but for the first `after`, and its result if it has one. Without `after`, only that."""

    route = Route("GET", "/jobs/{job_id}", None)

    after: Position | None = None
    seconds: PollSeconds = 0

    def decode_result(self, encoded: Any) -> JobUpdate:
        update = super().decode_result(encoded)
        for each in (*update.events, update.result):
            messages.check_event(each)
        return update


class CancelJob(_OnJob[bool]):
    """Interrupts a job, or keeps it from running. Returns whether it had yet to end."""

    route = Route("POST", "/jobs/{job_id}/cancel")


class GetToolCalls(_OnJob[list[ToolCall] | None]):
    """Returns a job's calls to its client's tools but for the first `after`, or null once it has ended."""

    route = Route("GET", "/jobs/{job_id}/tool_calls")

    after: Position = 0
    seconds: PollSeconds = 0


class AnswerToolCall(_OnJob[None]):
    """Gives a job the result of a tool."""

    answer: ToolAnswer


def unknown_job(job_id: str) -> NotFoundError:
    """Returns the error for an id that a session does not know."""
    return NotFoundError(
        f"The session has no job {job_id!r}. Jobs are forgotten an hour after they end, or on a restart."
    )
