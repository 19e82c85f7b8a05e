"""The requests that one of a kernel's workers serves."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import BinaryIO

from kernelexec import background
from kernelexec.background import offload
from kernelexec.errors import KernelStartError, WorkspaceError
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.connection import Kernel, OnOutput
from kernelexec.kernel.languages import PYTHON, Language
from kernelexec.kernel.replies import KILLED, Answer, LoadReply, LookupReply, R, SaveReply, StartReply, StateReply
from kernelexec.kernel.transfer import Payload
from kernelexec.models.notices import Notice, of_kind
from kernelexec_kernel.text import shorten

# A cell's timeout may be far shorter than a large value needs.
LEAST_TRANSFER_SECONDS = 120
_MOST_FATAL_VARIABLES = 10
_MOST_NAMED = 10
_HUNG_SECONDS = 15
_FINISH_SECONDS = 10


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

    async def start(self) -> StartReply:
        return await self.kernel.start_worker(self.name)

    async def replace(self, snapshot: int | None) -> bool:
        return await self.kernel.replace_worker(self.name, snapshot)

    async def request(
        self, request: requests.Request[R], timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Answer[R]:
        return await self.kernel.request(request, self.name, timeout or self.transfer_seconds, on_output)

    async def set_variable(
        self, name: str, value: object, keep: Callable[[BinaryIO], object]
    ) -> tuple[Answer[LookupReply], bool]:
        """Sends a value. If Python then has too little memory, it is unset, and the reply is a refusal.

        Also returns whether that has cost the name an earlier value. `keep` is given the value's file, in a thread.
        """
        async with transfer.payload(self.kernel) as payload:
            await offload(payload.pack, name, value, self.language.codec)
            with payload.open() as file:
                sending = self.request(requests.SetVariable(name, payload.path_inside))
                keeping = background.start(offload(keep, file))
                try:
                    answer = await sending
                finally:
                    await keeping
            if answer.fault or self.language.family != PYTHON or not await self.kernel.guard.is_over_memory():
                return answer, False
            unset = await self.request(requests.UnsetVariable(name))
        refusal = unset.reply.model_copy(update={"refusal": transfer.too_large(self.kernel)})
        return unset.instead(refusal), not answer.reply.missing

    async def get_variable(self, name: str, found: list[object], *, allow_pickle: bool) -> Answer[LookupReply]:
        """Appends the value to `found`, if there is one."""
        async with transfer.payload(self.kernel) as payload:
            answer = await self.request(requests.GetVariable(name, payload.path_inside, allow_pickle))
            if not (answer.fault or answer.reply.missing):
                found.append(await offload(payload.unpack, name, self.language.codec, allow_pickle=allow_pickle))
            return answer

    async def state_size(self) -> int | None:
        """Returns the memory that Python's variables take, where the host can tell and there is a limit."""
        is_known = self.language.family == PYTHON and self.kernel.max_memory < math.inf
        return await self.kernel.guard.state_size() if is_known else None

    async def load(self, request: requests.Load, size_when_saved: int | None) -> Answer[LoadReply]:
        """Has a fresh worker load saved variables."""
        answer = await self.request(request)
        if answer.reply.died is not None and not answer.stop_reason and self.kernel.is_alive:
            await self.start()
            answer = await self.request(replace(request, warily=True))
        if size_when_saved is not None:
            await self.kernel.guard.excuse_growth(size_when_saved)
        if not answer.fault and await self.kernel.guard.is_over_memory():
            limit = f"it does not fit the memory limit of {self.kernel.max_memory / 2**20:g} MB (max_memory)"
            return answer.instead(LoadReply(refusal=limit))
        return answer

    async def reseed(self, *, seeded_too: bool) -> list[Notice]:
        """Seeds anew the random number generators that no cell seeded, or all. Returns a notice if that failed."""
        problem = (await self.request(requests.Reseed(seeded_too))).fault
        return [Notice("other", f"The random number generators could not be reseeded: {problem}")] if problem else []

    async def finish(self, unsaved: Collection[str] | None, on_output: OnOutput) -> list[Notice]:
        """Has the worker run its exit handlers and close its files, after which it is of no use. Returns notices.

        If the session is to go on from a save, `unsaved` are the variables that this lacks.
        """
        if not (self.is_running and self.name in self.kernel.unfinished):
            return []
        request = requests.Finish(None if unsaved is None else sorted(unsaved))
        answer = await self.request(request, _FINISH_SECONDS, on_output)
        if problem := answer.fault:
            text = f"As the {self.language.name} kernel ended, it did not finish its files or exit handlers: {problem}"
            return [Notice("exit", text)]
        return of_kind("exit", answer.reply.notices)

    async def move_to_fresh_process(self, snapshot: int | None) -> list[Notice]:
        """Moves the variables out of a snapshot that holds a library which cannot run in a fork. Returns notices."""

        async def ask(request: requests.Save) -> Answer[SaveReply]:
            if not self.is_running and await self.replace(snapshot):
                await self.start()
            return await self.request(replace(request, apart=True))  # A variable that hangs is given up sooner there.

        async with transfer.payload(self.kernel) as payload:
            memory = await self.state_size()
            saved = await save_variables(payload, ask)
            if not (problem := saved.fault):
                pieces: list[tuple[str, int, int]] = []
                with contextlib.suppress(WorkspaceError):  # Loading reports the damage.
                    pieces = await offload(payload.saved_pieces, saved.reply)
                await self.replace(None)
                await self.start()
                loaded = await self.load(requests.Load(payload.path_inside, pieces), memory)
                if not (problem := loaded.fault):
                    return describe_unsaved(loaded.reply)
            if not await self.replace(snapshot):
                await self.replace(None)
                raise KernelStartError(problem)
            await self.start()
        text = (
            f"The variables are back, but could not be moved to a fresh process: {problem}. Libraries with threads of "
            "their own, such as Polars, may hang until the session is restarted."
        )
        return [Notice("left_out", text)]


async def save_variables(
    payload: Payload, ask: Callable[[requests.Save], Awaitable[Answer[SaveReply]]]
) -> Answer[SaveReply]:
    """Has variables written to `payload`. One that crashes or hangs the saver is left out.

    Running out of memory or time is no variable's fault, so then the answer is a failure.
    """
    fatal: set[str] = set()
    for _ in range(_MOST_FATAL_VARIABLES):
        answer = await ask(requests.Save(payload.path_inside, skip=sorted(fatal)))
        if answer.violation or (answer.reply.died is None and not answer.stop_reason):
            break
        culprit, silence = await offload(payload.last_attempted)
        is_to_blame = silence > _HUNG_SECONDS if answer.stop_reason else answer.reply.died != KILLED
        if not (culprit and is_to_blame) or culprit in fatal or not payload.kernel.is_alive:
            break
        fatal.add(culprit)
    return answer


def describe_unsaved(reply: StateReply, verb: str = "restored") -> list[Notice]:
    """Returns notices of what a save or a load has left out or changed."""
    if not reply.unsaved:
        return of_kind("left_out", reply.notices)
    listed = "; ".join(f"`{each.name}` ({each.reason[:100]})" for each in reply.unsaved[:_MOST_NAMED])
    if rest := ", ".join(f"`{each.name}`" for each in reply.unsaved[_MOST_NAMED:]):
        listed += f"; also {rest}"
    return of_kind("left_out", [shorten(f"These variables could not be {verb}: {listed}.", 4000), *reply.notices])
