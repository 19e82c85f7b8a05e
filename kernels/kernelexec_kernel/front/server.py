"""Routes the host's requests to workers, one at a time, and answers each exactly once."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable

from kernelexec_kernel import processes, wire, workers
from kernelexec_kernel.front.job import Job
from kernelexec_kernel.front.output import Stream
from kernelexec_kernel.front.reactor import Reactor, watch_children
from kernelexec_kernel.front.snapshots import Snapshots
from kernelexec_kernel.front.worker import STREAMS, Worker
from kernelexec_kernel.wire import Channel, Message, ProtocolError


class Front:
    def __init__(
        self,
        host: Channel,
        settings: Message,
        confine_worker: Callable[[], None],
        report_kills: Callable[[Message], list[Message]] = lambda reply: [],
    ) -> None:
        processes.set_name("kx-front")
        processes.adopt_orphans()
        # A cell can signal its parent. With no handler, these would end the session.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._host = host
        self._settings = settings
        self._confine_worker = confine_worker
        self._report_kills = report_kills
        self._reactor = Reactor()
        self._workers: dict[str, Worker] = {}
        self._snapshots = Snapshots(self._reactor)
        self._job: Job | None = None
        self._background = Stream("background", settings["max_output"])
        self._child_ended = watch_children()
        self._reactor.watch(self._child_ended, self._reap)
        self._reactor.watch(host.socket.fileno(), self._read_host)

    def serve(self) -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._reactor.run_once()
        finally:
            for worker in self._workers.values():
                worker.kill()
            processes.end_descendants()

    def on_text(self, worker: Worker | None, stream: str, text: str) -> None:
        if self._job and self._job.worker is worker and stream in STREAMS:
            self._job.write(stream, text)
        else:
            self._background.write(text)

    def on_message(self, worker: Worker, message: Message) -> None:
        kind = message["type"]
        if kind == "stream":
            if not isinstance(message.get("text"), str):
                raise ProtocolError("output is not text")
            self.on_text(worker, str(message.get("name")), message["text"])
        elif kind == "ready":
            worker.interrupt_signal = message.get("interrupt_signal", worker.interrupt_signal)
            worker.takes_pipes = bool(message.get("takes_pipes"))
        elif kind == "call" and (descriptor := worker.take_descriptor()) is not None:
            if self._job and self._job.worker is worker and self._job.request["type"] == "execute":
                self._job.call(message, descriptor)
            else:
                os.close(descriptor)
        elif self._job and self._job.worker is worker:
            if kind == "started":
                self._job.start()
            elif kind == "reply":
                request = self._job.request
                if request["type"] == "snapshot" and (descriptor := worker.take_descriptor()) is not None:
                    self._snapshots.keep_only(request["keep"])
                    self._snapshots.add(request["number"], descriptor)
                self._finish(self._job, message)
            else:
                self._job.forward(message)
        if message.get("ack"):
            worker.send({"type": "ack"})

    def _read_host(self) -> None:
        for message in self._host.read():
            if message["type"] == "replace":
                self._send([{"type": "reply", "missing": not self._replace(message["worker"], message["snapshot"])}])
            elif message["type"] == "save_snapshot":
                self._snapshots.save(message, lambda saved: self._send([saved]))
            elif message["type"] not in ("interrupt", "answer"):
                self._begin(message)
            elif self._job and message["type"] == "answer":
                self._job.answer(message)
            elif self._job:
                self._job.stop()

    def _replace(self, name: str, snapshot: int | None) -> bool:
        thawed = None if snapshot is None else self._snapshots.thaw(snapshot)
        if snapshot is not None and thawed is None:
            return False
        if old := self._workers.pop(name, None):
            old.disconnect()
            _end_with_helpers(old)
        if thawed:
            self._workers[name] = Worker.adopt(name, self._reactor, self, *thawed)
        return True

    def _begin(self, request: Message) -> None:
        try:
            worker = self._workers.get(request["worker"]) or self._start_worker(request["worker"])
        except OSError as error:
            self._send([{"type": "reply", "refusal": f"No process could be started: {error}"}])
            return
        worker.drain_output()
        own = {each.pid for each in self._workers.values()}
        others = {*processes.children(os.getpid()), *processes.children(worker.pid)} - own
        self._job = Job(
            request, worker, self._reactor, self._send, self._settings["max_output"], (others | own) - {worker.pid}
        )
        if worker.exit_code is None:
            self._send(self._report_kills({}))
            worker.request(request, pipes_shared=bool(others))
        else:
            self._finish(self._job, {})

    def _start_worker(self, name: str) -> Worker:
        def main(channel: Channel) -> None:
            self._confine_worker()
            workers.run(name, self._settings, channel)

        worker = self._workers[name] = Worker.start(name, self._reactor, self, main)
        return worker

    def _finish(self, job: Job, reply: Message) -> None:
        messages = job.finish(reply)
        self._job = None
        if job.worker.exit_code is not None:
            _end_with_helpers(self._workers.pop(job.worker.name))
        self._send([*self._background.take(), *self._report_kills(messages[-1]), *messages])

    def _reap(self) -> None:
        os.read(self._child_ended, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._on_exit(*ended)

    def _on_exit(self, pid: int, status: int) -> None:
        for worker in [each for each in self._workers.values() if each.pid == pid and each.exit_code is None]:
            worker.drain_messages()
            worker.disconnect()
            worker.exit_code = processes.exit_code(status)
            # An idle worker's end is reported to the next request for it.
            if self._job and self._job.worker is worker:
                self._finish(self._job, {})

    def _send(self, messages: list[Message]) -> None:
        if messages:
            self._host.socket.sendall(b"".join(map(wire.encode, messages)))


def _end_with_helpers(worker: Worker) -> None:
    """Its successor can neither talk to them nor wait for them."""
    worker.kill()
    processes.send_signal(processes.in_session(worker.pid), signal.SIGKILL)
