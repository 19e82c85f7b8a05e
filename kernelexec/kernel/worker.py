"""The requests that one of a kernel's workers serves."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from kernelexec.background import offload
from kernelexec.errors import KernelStartError, WorkspaceError
from kernelexec.kernel import messages, outcome, transfer
from kernelexec.kernel.connection import Answer, Kernel
from kernelexec.kernel.languages import PYTHON, Language
from kernelexec.kernel.transfer import Payload
from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Message

# A cell's timeout may be far shorter than a large value needs.
LEAST_TRANSFER_SECONDS = 120
REPLACE_SECONDS = 25  # The front waits 20 for a snapshot to wake.
_MOST_FATAL_VARIABLES = 10
_MOST_NAMED = 10
_HUNG_SECONDS = 15
_FINISH_SECONDS = 10
_KILLED = 137


class Worker:
    """The host's handle on the process that runs one language in a kernel."""

    def __init__(self, kernel: Kernel, language: Language, timeout: float) -> None:
        self.kernel = kernel
        self.language = language
        self.name = language.worker
        self.transfer_seconds = max(timeout, LEAST_TRANSFER_SECONDS)

    @property
    def is_running(self) -> bool:
        return self.kernel.is_alive and self.name in self.kernel.workers

    async def start(self) -> messages.Reply:
        reply = await self.kernel.start_worker(self.name)
        return reply.model_copy(update={"notices": describe_unsaved(reply)}) if reply.unsaved else reply

    async def request(
        self, message: Message, timeout: float | None = None, on_output: Callable[[messages.Output], None] | None = None
    ) -> Answer:
        return await self.kernel.request(message | {"worker": self.name}, timeout or self.transfer_seconds, on_output)

    async def set_variable(self, name: str, value: object) -> Answer:
        """Sends a value. If Python then has too little memory, it is unset, and the reply is a refusal.

        That reply is `incomplete` if the name had an earlier value.
        """
        async with transfer.payload(self.kernel) as payload:
            await offload(payload.pack, name, value, self.language.codec)
            answer = await self.request({"type": "set_variable", "name": name, "path": payload.path_inside})
            if fault(answer) or self.language.family != PYTHON or not await self.is_over_memory():
                return answer
            unset = await self.request({"type": "unset_variable", "name": name})
        refusal = {"refusal": transfer.too_large(self.kernel), "incomplete": not answer.reply.missing}
        return replace(unset, reply=unset.reply.model_copy(update=refusal))

    async def is_over_memory(self) -> bool:
        return self.kernel.guard is not None and await self.kernel.guard.is_over_memory()

    async def state_size(self) -> int | None:
        """Returns the memory that Python's variables take, where the host can tell and there is a limit."""
        is_known = self.language.family == PYTHON and self.kernel.max_memory < math.inf
        return await self.kernel.guard.state_size() if self.kernel.guard and is_known else None

    async def load(self, payload: Payload, pieces: list[tuple[str, int, int]], size_when_saved: int | None) -> Answer:
        """Has a fresh worker load the variables in `payload`, or Python those in `pieces` of files if there are any."""
        request = {"type": "load", "path": payload.path_inside, "pieces": pieces}
        answer = await self.request(request)
        if answer.reply.died is not None and not answer.stop_reason and self.kernel.is_alive:
            await self.start()
            answer = await self.request(request | {"warily": True})
        if self.kernel.guard and size_when_saved is not None:
            await self.kernel.guard.excuse_growth(size_when_saved)
        if not fault(answer) and await self.is_over_memory():
            limit = f"it does not fit the memory limit of {self.kernel.max_memory / 2**20:g} MB (max_memory)"
            return replace(answer, reply=messages.Reply(refusal=limit))
        return answer

    async def reseed(self, *, seeded_too: bool) -> list[str]:
        """Seeds anew the random number generators that no cell seeded, or all. Returns a notice if that failed."""
        problem = fault(await self.request({"type": "reseed", "seeded_too": seeded_too}))
        return [f"The random number generators could not be reseeded: {problem}"] if problem else []

    async def finish(self, unsaved: Collection[str] | None, on_output: Callable[[messages.Output], None]) -> list[str]:
        """Has the worker run its exit handlers and close its files, after which it is of no use. Returns notices.

        If the session is to go on from a save, `unsaved` are the variables that this lacks.
        """
        if not (self.is_running and self.name in self.kernel.unfinished):
            return []
        request = {"type": "finish", "unsaved": None if unsaved is None else sorted(unsaved)}
        answer = await self.request(request, _FINISH_SECONDS, on_output)
        if problem := fault(answer):
            return [
                f"As the {self.language.name} kernel ended, it did not finish its files or exit handlers: {problem}"
            ]
        return answer.reply.notices

    async def get_variable(self, name: str, found: list[object], *, allow_pickle: bool) -> Answer:
        """Appends the value to `found`, if there is one."""
        async with transfer.payload(self.kernel) as payload:
            request = {"type": "get_variable", "name": name, "path": payload.path_inside, "allow_pickle": allow_pickle}
            answer = await self.request(request)
            if not (fault(answer) or answer.reply.missing):
                found.append(await offload(payload.unpack, name, self.language.codec, allow_pickle=allow_pickle))
            return answer

    async def replace(self, snapshot: int | None) -> bool:
        """Swaps this worker for one from a snapshot, or with None for a fresh one, which then needs `start`.

        If the snapshot has gone, returns False and changes nothing.
        """
        answer = await self.request({"type": "replace", "snapshot": snapshot}, REPLACE_SECONDS)
        if answer.reply.missing or fault(answer):
            return False
        self.kernel.workers.discard(self.name)
        if self.kernel.after_thaw:
            await offload(self.kernel.after_thaw)
        return True

    async def move_to_fresh_process(self, snapshot: int | None) -> list[str]:
        """Moves the variables out of a snapshot that holds a library which cannot run in a fork. Returns notices."""

        async def ask(request: Message) -> Answer:
            if not self.is_running and await self.replace(snapshot):
                await self.start()
            return await self.request(request | {"apart": True})  # A variable that hangs is given up sooner there.

        async with transfer.payload(self.kernel) as payload:
            memory = await self.state_size()
            answer = await save_variables(payload, ask)
            if not fault(answer):
                pieces: list[tuple[str, int, int]] = []
                with contextlib.suppress(WorkspaceError):  # Loading reports the damage.
                    pieces = await offload(payload.saved_pieces, answer.reply)
                await self.replace(None)
                await self.start()
                answer = await self.load(payload, pieces, memory)
            if not (problem := fault(answer)):
                return describe_unsaved(answer.reply)
            if not await self.replace(snapshot):
                await self.replace(None)
                raise KernelStartError(problem)
            await self.start()
        return [
            f"The variables are back, but could not be moved to a fresh process: {problem}. Libraries with threads of "
            "their own, such as Polars, may hang until the session is restarted."
        ]


async def save_variables(payload: Payload, ask: Callable[[Message], Awaitable[Answer]]) -> Answer:
    """Has variables written to `payload`. One that crashes or hangs the saver is left out.

    Running out of memory or time is no variable's fault, so then the answer is a failure.
    """
    fatal: set[str] = set()
    for _ in range(_MOST_FATAL_VARIABLES):
        answer = await ask({"type": "save", "path": payload.path_inside, "skip": sorted(fatal)})
        if answer.violation or (answer.reply.died is None and not answer.stop_reason):
            break
        culprit, silence = await offload(payload.last_attempted)
        is_to_blame = silence > _HUNG_SECONDS if answer.stop_reason else answer.reply.died != _KILLED
        if not (culprit and is_to_blame) or culprit in fatal or not payload.kernel.is_alive:
            break
        fatal.add(culprit)
    return answer


def describe_unsaved(reply: messages.Reply, verb: str = "restored") -> list[str]:
    """Returns notices of what a save or a load has left out or changed."""
    listed = "; ".join(f"`{each.name}` ({each.reason[:100]})" for each in reply.unsaved[:_MOST_NAMED])
    rest = ", ".join(f"`{each.name}`" for each in reply.unsaved[_MOST_NAMED:])
    notice = f"These variables could not be {verb}: {listed}{'; also ' if rest else ''}{rest}."
    return [shorten(notice, 4000)] * bool(reply.unsaved) + reply.notices


def fault(answer: Answer) -> str | None:
    """Returns what went wrong with a request other than a cell."""
    reply = answer.reply
    if answer.stop_reason:
        return f"it went past the session's {answer.violation.limit}" if answer.violation else "it took too long"
    if reply.died is not None:
        return f"the kernel {outcome.describe_death(answer)}"
    text = f"{reply.error.name}: {reply.error.value}" if reply.error else reply.refusal
    return text and text[:2000]


def died_while_idle(answer: Answer) -> bool:
    """Tells whether the worker had died before the request, so that none of it was carried out."""
    return answer.reply.died is not None and not answer.reply.started and not answer.stop_reason
