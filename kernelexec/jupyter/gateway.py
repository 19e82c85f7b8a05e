"""Answers Jupyter requests from a session, on one thread that never waits for the session."""

import contextlib
import dataclasses
import logging
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

import zmq

from kernelexec import background
from kernelexec.api.handles import SessionHandle
from kernelexec.backends.execution import Execution
from kernelexec.backends.report import carried_over
from kernelexec.background import offload
from kernelexec.errors import UnsupportedError
from kernelexec.jupyter import contents
from kernelexec.jupyter.channels import Channels, Content, JupyterRequest
from kernelexec.kernel.replies import CompletionReply, TextReply
from kernelexec.kernel.requests import Complete, Inspect
from kernelexec.models import Event, ResultEvent, TextEvent
from kernelexec.models.notices import notices_of
from kernelexec.models.outcome import remarks
from kernelexec.session.session import LocalSession

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger(__name__)


class Mailbox:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._lock = threading.RLock()  # A signal handler may post in the middle of a post.

    def fileno(self) -> int:
        return self._reader.fileno()

    def post(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Posts a call from any thread. It does nothing once the mailbox is closed."""
        with self._lock:
            if self._writer.fileno() >= 0:
                self._calls.append(partial(function, *args, **kwargs))
                with contextlib.suppress(BlockingIOError):  # The reader has enough to wake it.
                    self._writer.send(b"\0")

    def take(self) -> Iterator[Callable[[], object]]:
        """Yields the calls posted so far. Later ones wait, so that a flood cannot starve the reader's other work."""
        self._reader.recv(65536)
        for _ in range(len(self._calls)):
            yield self._calls.popleft()

    def close(self) -> None:
        with self._lock:
            self._writer.close()
            self._reader.close()
            self._calls.clear()


class JupyterGateway:
    def __init__(
        self, session: SessionHandle, connection: Mapping[str, Any], on_shutdown: Callable[[], None] | None = None
    ) -> None:
        """Serves a session. Without `on_shutdown`, the session has another owner, and clients cannot end it."""
        self._session = session
        self._on_shutdown = on_shutdown
        self._channels = Channels(connection)
        self._mailbox = Mailbox()
        self._waiting: deque[JupyterRequest] = deque()
        self._active: JupyterRequest | None = None
        self._running: Execution | None = None
        self._execution_count = 0
        self._already_told: list[str] = []
        self._serving = True
        self._control_handlers: dict[str, Callable[[JupyterRequest], Content | None]] = {
            "kernel_info": lambda _: contents.kernel_info(),
            "interrupt": self._interrupt,
            "shutdown": self._shutdown,
        }
        self._shell_handlers: dict[str, Callable[[JupyterRequest], Content | None]] = {
            **self._control_handlers,
            "execute": self._execute,
            "complete": self._complete,
            "inspect": self._inspect,
            "is_complete": lambda request: contents.completeness(contents.SourceContent.check(**request.content).code),
            "history": self._history,
            "comm_info": lambda _: {"status": "ok", "comms": {}},
        }
        self._thread = threading.Thread(target=self._serve, name="kernelexec-jupyter", daemon=True)
        self._thread.start()

    def interrupt(self) -> None:
        """Interrupts the running cell. It may be called from any thread, and from a signal handler."""
        self._mailbox.post(self._stop_cell)

    def close(self) -> None:
        self._mailbox.post(self._stop_serving)
        self._thread.join()

    def _serve(self) -> None:
        channels = self._channels
        readers: dict[Any, Callable[[], None]] = {
            self._mailbox.fileno(): self._read_mail,
            channels.heartbeat: channels.echo_heartbeat,
            channels.iopub: channels.welcome_subscriber,
            channels.control: self._read_control,
            channels.shell: self._read_shell,
        }
        poller = zmq.Poller()
        for source in readers:
            poller.register(source, zmq.POLLIN)
        try:
            while self._serving:
                for source, _ in poller.poll():
                    _survive(readers[source])
                while self._serving and self._waiting and not self._active:
                    self._active = self._waiting.popleft()
                    _survive(partial(self._answer, self._active, self._shell_handlers))
        finally:
            self._mailbox.close()
            channels.close()

    def _read_mail(self) -> None:
        for call in self._mailbox.take():
            _survive(call)

    def _read_control(self) -> None:
        if request := self._channels.receive(self._channels.control):
            self._answer(request, self._control_handlers)

    def _read_shell(self) -> None:
        while self._channels.shell.poll(0):
            if request := self._channels.receive(self._channels.shell):
                self._waiting.append(request)

    def _stop_serving(self) -> None:
        self._stop_cell()
        self._serving = False

    def _answer(
        self, request: JupyterRequest, handlers: Mapping[str, Callable[[JupyterRequest], Content | None]]
    ) -> None:
        def start() -> Content | None:
            self._channels.publish("status", {"execution_state": "busy"}, request)
            if request.kind not in handlers:
                raise UnsupportedError(f"{request.kind}_request is not supported on this channel")
            return handlers[request.kind](request)

        self._settle(request, start)

    def _settle(self, request: JupyterRequest, step: Callable[[], Content | None]) -> None:
        """Replies with what `step` returns or raises. None means that a later step will reply."""
        try:
            content = step()
        except Exception as error:
            content = {"status": "error", **contents.error(type(error).__name__, str(error))}
            if request.kind == "execute":
                content["execution_count"] = self._execution_count
                _survive(partial(self._fail_cell, request, content))
        if content is not None:
            if request is self._active:
                self._active = self._running = None
            self._channels.reply(request, content)
            self._channels.publish("status", {"execution_state": "idle"}, request)

    def _settle_later(self, request: JupyterRequest, future: Future[T], step: Callable[[T], Content]) -> None:
        future.add_done_callback(lambda _: self._mailbox.post(self._settle, request, lambda: step(future.result())))

    def _interrupt(self, request: JupyterRequest) -> Content:
        self._stop_cell()
        return {"status": "ok"}

    def _stop_cell(self) -> None:
        if self._running:
            self._running.cancel(abandon=True)

    def _shutdown(self, request: JupyterRequest) -> Content:
        if self._on_shutdown:
            self._on_shutdown()
        return {"status": "ok", "restart": bool(request.content.get("restart"))}

    def _execute(self, request: JupyterRequest) -> Content | None:
        if request.aborted:
            return {"status": "aborted"}
        execute = contents.ExecuteContent.check(**request.content)
        cell = self._session.owner.cell(execute.code, "python")
        if not cell.code.strip():  # How consoles ask for the prompt's number.
            self._settle_later(request, self._submit(_count_cells), partial(self._answer_blank, request, execute))
            return None
        # A guest must not use up the news that the session lost its state: the owner has to hear it too.
        cell = dataclasses.replace(
            cell,
            streams=True,
            is_counted=execute.store_history and not execute.silent,
            repeats_notices=self._on_shutdown is None,
        )
        self._running = self._session.start(cell)
        background.submit(self._follow(request, execute, self._running))
        return None

    async def _follow(self, request: JupyterRequest, execute: contents.ExecuteContent, execution: Execution) -> None:
        """Posts what happens to a cell to the gateway's thread."""
        await execution.wait_until(lambda: execution.count_before is not None)
        if execution.count_before is not None:
            self._mailbox.post(self._begin_cell, request, execute, execution.count_before + execution.cell.is_counted)
        async for event in execution.follow():
            if not execute.silent:
                self._mailbox.post(self._show, request, event)
        self._mailbox.post(self._settle, request, partial(self._end_cell, request, execute, execution))

    def _answer_blank(self, request: JupyterRequest, execute: contents.ExecuteContent, count: int) -> Content:
        self._begin_cell(request, execute, count)
        return contents.success(execute, count)

    def _submit(self, work: Callable[[LocalSession], Awaitable[T]]) -> Future[T]:
        return self._session.submit(lambda backend: work(cast(LocalSession, backend)))

    def _begin_cell(self, request: JupyterRequest, execute: contents.ExecuteContent, number: int) -> None:
        self._execution_count = number
        if not execute.silent:
            self._channels.publish("execute_input", {"code": execute.code, "execution_count": number}, request)

    def _show(self, request: JupyterRequest, event: Event) -> None:
        if not isinstance(event, ResultEvent):
            self._channels.publish(*contents.output(event, self._execution_count), request)

    def _end_cell(self, request: JupyterRequest, execute: contents.ExecuteContent, execution: Execution) -> Content:
        result = execution.result()
        if not execute.silent:
            if result.background_output:
                self._show(request, TextEvent(type="stdout", text=result.background_output))
            for notice in remarks(result):
                if notice not in self._already_told:
                    self._show(request, TextEvent(type="stderr", text=notice + "\n"))
            repeated = carried_over(notices_of(result), result.execution_count) if execution.is_abandoned else []
            self._already_told = [each.text for each in repeated]
        if error := contents.cell_error(execution):
            self._fail_cell(request, error)
            return {"status": "error", "execution_count": self._execution_count, **error}
        return contents.success(execute, self._execution_count)

    def _fail_cell(self, request: JupyterRequest, error: Content) -> None:
        if request.content.get("silent"):
            return
        self._channels.publish("error", {key: error[key] for key in ("ename", "evalue", "traceback")}, request)
        if request.content.get("stop_on_error", True):
            # Marked before the reply leaves, so that nothing sent in answer to it is aborted.
            self._read_shell()
            for waiting in self._waiting:
                waiting.aborted = True

    def _complete(self, request: JupyterRequest) -> None:
        lookup = contents.Lookup.check(**request.content)

        def describe(reply: CompletionReply) -> Content:
            span = {"cursor_start": reply.start, "cursor_end": lookup.cursor}
            return {"status": "ok", "matches": reply.matches, **span, "metadata": {}}

        query = Complete(lookup.code, lookup.cursor)
        self._settle_later(request, self._submit(lambda session: session.runtime.query(query)), describe)

    def _history(self, request: JupyterRequest) -> None:
        query = contents.HistoryQuery.check(**request.content)

        async def read(session: LocalSession) -> dict[int, str]:
            sources = await offload(session.journal.python_sources)
            # The next number may be that of a silent cell.
            return {n: code for n, code in sources.items() if n <= session.runtime.history.execution_count}

        self._settle_later(request, self._submit(read), query.answer)

    def _inspect(self, request: JupyterRequest) -> None:
        lookup = contents.Lookup.check(**request.content)

        def describe(reply: TextReply) -> Content:
            data = {} if reply.missing else {"text/plain": reply.text}
            return {"status": "ok", "found": not reply.missing, "data": data, "metadata": {}}

        query = Inspect(lookup.code, lookup.cursor, lookup.detail_level)
        self._settle_later(request, self._submit(lambda session: session.runtime.query(query)), describe)


async def _count_cells(session: LocalSession) -> int:
    return session.runtime.history.execution_count


def _survive(call: Callable[[], object]) -> None:
    """Makes a call and logs its failure, since one message that cannot be sent must not end the service."""
    try:
        call()
    except Exception:
        logger.exception("A Jupyter message could not be handled")
