"""The requests that one of a kernel's workers serves."""

from collections.abc import Awaitable, Callable

from kernelexec.background import offload
from kernelexec.client import messages, outcome, transfer
from kernelexec.client.kernel import Answer, Kernel
from kernelexec.client.transfer import Parcel
from kernelexec.languages import Language
from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Message

# A cell's timeout may be far shorter than a large value needs.
LEAST_TRANSFER_SECONDS = 120
REPLACE_SECONDS = 10
_MOST_FATAL_VARIABLES = 10
_MOST_NAMED = 10


class Worker:
    def __init__(self, kernel: Kernel, language: Language, timeout: float) -> None:
        self.kernel = kernel
        self.language = language
        self.name = language.worker
        self.transfer_seconds = max(timeout, LEAST_TRANSFER_SECONDS)

    @property
    def is_running(self) -> bool:
        return self.kernel.is_alive and self.name in self.kernel.workers

    async def start(self) -> messages.Reply:
        return await self.kernel.start_worker(self.name)

    async def request(
        self, message: Message, timeout: float | None = None, on_output: Callable[[messages.Output], None] | None = None
    ) -> Answer:
        return await self.kernel.request(message | {"worker": self.name}, timeout or self.transfer_seconds, on_output)

    async def set_variable(self, name: str, value: object) -> Answer:
        async with transfer.parcel(self.kernel) as parcel:
            await offload(parcel.pack, name, value, self.language.codec)
            return await self.request({"type": "set_variable", "name": name, "path": parcel.path_inside})

    async def get_variable(self, name: str, found: list[object], *, allow_pickle: bool) -> Answer:
        """Appends the value to `found`, if there is one."""
        async with transfer.parcel(self.kernel) as parcel:
            request = {"type": "get_variable", "name": name, "path": parcel.path_inside, "allow_pickle": allow_pickle}
            answer = await self.request(request)
            if not (fault(answer) or answer.reply.missing):
                found.append(await offload(parcel.unpack, name, self.language.codec, allow_pickle=allow_pickle))
            return answer

    async def replace(self, snapshot: int | None) -> bool:
        """Swaps this worker for one from a snapshot, or with None for a fresh one, which then needs `start`.

        If the snapshot has gone, returns False and changes nothing.
        """
        answer = await self.request({"type": "replace", "snapshot": snapshot}, REPLACE_SECONDS)
        if answer.reply.missing or fault(answer):
            return False
        self.kernel.workers.discard(self.name)
        return True


async def save_variables(parcel: Parcel, ask: Callable[[Message], Awaitable[Answer]], fatal: set[str]) -> Answer:
    """Has variables written to `parcel`. One that crashes or hangs the saver joins `fatal`, and is left out."""
    for _ in range(_MOST_FATAL_VARIABLES):
        answer = await ask({"type": "save", "path": parcel.path_inside, "skip": sorted(fatal)})
        if answer.reply.died is None and not answer.stop_reason:
            break
        culprit = await offload(parcel.last_attempted)
        if not culprit or culprit in fatal or not parcel.kernel.is_alive:
            break
        fatal.add(culprit)
    return answer


def describe_unsaved(reply: messages.Reply) -> list[str]:
    listed = "; ".join(f"`{each.name}` ({each.reason[:100]})" for each in reply.unsaved[:_MOST_NAMED])
    rest = ", ".join(f"`{each.name}`" for each in reply.unsaved[_MOST_NAMED:])
    notice = f"These variables could not be restored: {listed}{'; also ' if rest else ''}{rest}."
    return [shorten(notice, 4000)] if reply.unsaved else []


def fault(answer: Answer) -> str | None:
    """What went wrong with a request other than a cell."""
    reply = answer.reply
    if answer.stop_reason:
        return f"it went past the session's {answer.breach.limit}" if answer.breach else "it took too long"
    if reply.died is not None:
        return f"the kernel {outcome.describe_death(answer)}"
    text = f"{reply.error.name}: {reply.error.value}" if reply.error else reply.refusal
    return text and text[:2000]


def died_while_idle(answer: Answer) -> bool:
    """If so, none of the request was carried out."""
    return answer.reply.died is not None and not answer.reply.started and not answer.stop_reason
