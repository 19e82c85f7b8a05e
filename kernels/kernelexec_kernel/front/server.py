"""Routes the host's requests to workers, one at a time, and answers each exactly once."""

from __future__ import annotations

import contextlib
import os
import signal
from collections import deque
from collections.abc import Callable

from kernelexec_kernel import processes, wire, workers
from kernelexec_kernel.front import moving
from kernelexec_kernel.front.commands import Commands, Confine
from kernelexec_kernel.front.job import KILL_AFTER_SECONDS, FrontJob
from kernelexec_kernel.front.output import PendingText
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.front.snapshots import AT_MOVE, GONE, THAW_SECONDS, FrozenSnapshots, SavedSnapshots, channel_on
from kernelexec_kernel.front.worker import STREAMS, WorkerProcess
from kernelexec_kernel.platforms import system
from kernelexec_kernel.wire import Channel, Message, ProtocolError

_FREEZE_SECONDS = 30
_PYTHON = "python"
_CHANGE_NOTHING = ("snapshot", "save")


class Freezing:
    """A snapshot that a worker takes straight after a cell, while the result is on its way."""

    def __init__(self, worker: WorkerProcess, number: int, reactor: Reactor, *, is_spoilt: bool) -> None:
        self.worker = worker
        self.number = number
        self.is_spoilt = is_spoilt
        self._reactor = reactor
        reactor.schedule(_FREEZE_SECONDS, self._give_up)

    def hurry(self) -> None:
        self._reactor.schedule(KILL_AFTER_SECONDS, self.worker.kill)

    def end(self) -> None:
        self._reactor.cancel(self._give_up, self.worker.kill)

    def _give_up(self) -> None:
        self.worker.kill()


class Front:
    def __init__(
        self,
        host: Channel,
        settings: Message,
        confine: Confine = None,
        report_kills: Callable[[Message], list[Message]] = lambda reply: [],
        doors: moving.FrontDoors | None = None,
    ) -> None:
        system.set_name("kx-front")
        system.adopt_orphans(settings.get("mark"))
        # A cell can signal its parent. With no handler, these would end the session.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._doors = doors
        self._host = host
        self._settings = settings
        self._confine = confine
        self._report_kills = report_kills
        self._reactor = Reactor()
        self._workers: dict[str, WorkerProcess] = {}
        self._frozen = FrozenSnapshots(self._reactor, doors, self._send_one)
        self._snapshots: FrozenSnapshots | SavedSnapshots = self._frozen
        if settings.get("is_cold"):
            self._snapshots = SavedSnapshots(settings["exchange"], settings["snapshot_bytes"], self._send_one)
        self._start_from: dict[str, str] = {}
        """This has the saved snapshot that a worker is to load when it is next started."""
        self._commands = Commands(self._reactor, self._send, settings, confine)
        self._job: FrontJob | None = None
        self._freezing: Freezing | None = None
        self._mover: WorkerProcess | None = None
        """This worker has been asked to move, and has yet to answer."""
        self._inbox: deque[Message] = deque()
        """The host's messages wait here while a worker is freezing."""
        self._background = PendingText("background", settings["max_output"])
        self._child_ended = processes.watch_children()
        self._reactor.watch(self._child_ended, self._reap)
        self._reactor.watch(host.socket.fileno(), self._read_host)

    def serve(self) -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    while self._inbox and not self._freezing:
                        self._obey(self._inbox.popleft())
                    self._reactor.run_once()
        finally:
            for worker in self._workers.values():
                worker.kill()
            processes.end_descendants()

    def take_over(self, predecessor: Channel) -> None:
        """Takes a session over from the front in whose sandbox this one's is nested. `_move` is the other side."""
        assert self._doors
        self._frozen.take_over(predecessor)
        arrival = None
        if predecessor.receive()["has_worker"]:
            copy = channel_on(predecessor.descriptors.popleft())
            arrival = self._doors.admit(copy, is_from_parent=False), copy
        predecessor.send({"type": "ready"})
        self._inbox.extend(predecessor.receive()["inbox"])
        predecessor.close()
        if arrival:
            pid, copy = arrival
            with contextlib.suppress(OSError):  # If it has died, reaping it will say so.
                copy.send({"type": "adopted"})
            self._workers[_PYTHON] = WorkerProcess.adopt(_PYTHON, self._reactor, self, pid, copy.socket)

    def on_text(self, worker: WorkerProcess | None, stream: str, text: str) -> None:
        if self._job and self._job.worker is worker and stream in STREAMS:
            self._job.write(stream, text)
        else:
            self._background.write(text)

    def on_message(self, worker: WorkerProcess, message: Message) -> None:
        kind = message["type"]
        if kind == "stream":
            if not isinstance(message.get("text"), str):
                raise ProtocolError("output is not text")
            self.on_text(worker, str(message.get("name")), message["text"])
        elif kind == "ready":
            worker.interrupt_signal = message.get("interrupt_signal", worker.interrupt_signal)
            worker.takes_pipes = bool(message.get("takes_pipes"))
        elif kind == "stack_pipe" and worker.stack_pipe is None:
            worker.stack_pipe = worker.take_descriptor()
        elif kind == "call" and (descriptor := worker.take_descriptor()) is not None:
            with contextlib.suppress(OSError):
                os.write(descriptor, wire.encode({"type": "taken"}))
            if self._job and self._job.worker is worker and self._job.request["type"] == "execute":
                self._job.call(message, descriptor)
            else:
                os.close(descriptor)
        elif kind == "frozen" and self._freezing and self._freezing.worker is worker:
            self._end_freezing(self._freezing, worker.take_descriptor(), message.get("pid"))
        elif kind == "moving" and self._mover is worker:
            self._mover = None
        elif self._job and self._job.worker is worker:
            if kind == "started":
                self._job.start()
            elif kind == "reply":
                self._on_reply(self._job, message)
            else:
                self._job.forward(message)
        if message.get("ack"):
            worker.send({"type": "ack"})

    def _on_reply(self, job: FrontJob, reply: Message) -> None:
        number = job.request.get("snapshot")
        if number and job.request["type"] == "snapshot":
            self._snapshots.add(number, job.worker.take_descriptor(), reply)
        elif number and reply.get("freezing"):
            # A stopped job ends by killing the processes that are new, and the snapshot may be one by then.
            self._freezing = Freezing(job.worker, number, self._reactor, is_spoilt=job.is_stopped)
            # The host has to know now, so that it asks for another before it sends the next cell.
            reply = {**reply, "freezing": not job.is_stopped}
        self._finish(job, reply)

    def _end_freezing(self, freezing: Freezing, descriptor: int | None, pid: int | None) -> None:
        freezing.end()
        self._freezing = None
        if descriptor is not None and not freezing.is_spoilt:
            self._snapshots.add(freezing.number, descriptor, {"pid": pid})
            return
        if descriptor is not None:
            os.close(descriptor)
        self._send([{"type": "missed", "snapshot": freezing.number}])

    def _read_host(self) -> None:
        for message in self._host.read():
            if message["type"] == "command":
                self._commands.obey(message)
            else:
                self._inbox.append(message)
            if self._freezing and message["type"] == "interrupt":
                self._freezing.hurry()

    def _obey(self, message: Message) -> None:
        kind = message["type"]
        if kind == "keep":
            if message["latest"] is None or message["latest"] in self._snapshots:  # Or the older ones are all there is.
                self._snapshots.keep_only([message["latest"], *message["earlier"]])
        elif kind == "replace":
            self._send([{"type": "reply", "missing": not self._replace(message["worker"], message["snapshot"])}])
        elif kind == "make_way":
            self._make_way(message)
        elif kind == "branch":
            self._frozen.branch(message["snapshot"], self._host.descriptors.popleft())
        elif kind == "adopt":
            self._send([{"type": "reply", "missing": not self._adopt(message["worker"], message["folders"])}])
        elif kind == "save_snapshot":
            self._snapshots.save(message)
        elif kind not in ("interrupt", "tool_result"):
            self._begin(message)
        elif self._job and kind == "tool_result":
            self._job.answer(message)
        elif self._job:
            self._job.stop()

    def _replace(self, name: str, snapshot: int | None) -> bool:
        thawed = None
        if snapshot is None:
            self._start_from.pop(name, None)
        elif snapshot not in self._snapshots:
            return False
        elif isinstance(self._snapshots, SavedSnapshots):
            self._start_from[name] = self._snapshots.path(snapshot)
        elif not (thawed := self._snapshots.thaw(snapshot)):
            return False
        if name == _PYTHON:
            self._frozen.drop(AT_MOVE)
        if old := self._workers.pop(name, None):
            old.disconnect()
            _end_with_helpers(old)
        if thawed:
            self._workers[name] = WorkerProcess.adopt(name, self._reactor, self, *thawed)
        return True

    def _adopt(self, name: str, folders: list[str]) -> bool:
        """Takes in a copy of a snapshot from the parent's sandbox as a worker. Returns whether it has arrived."""
        assert self._doors
        newcomer = channel_on(self._host.descriptors.popleft())
        try:
            pid = self._doors.admit(newcomer, is_from_parent=True)
            newcomer.send({"type": "adopted", "folders": folders})
        except GONE:
            newcomer.close()
            return False
        self._workers[name] = WorkerProcess.adopt(name, self._reactor, self, pid, newcomer.socket)
        return True

    def _make_way(self, request: Message) -> None:
        """Sees to it that a snapshot has been left behind, and tells the host with which front, if that can be done."""
        number = request["snapshot"]
        if number in self._frozen and number not in self._frozen.left_behind:
            with contextlib.suppress(*GONE):
                self._move(request)  # If this works, the successor answers.
            self._frozen.drop(AT_MOVE)
        self._send([{"type": "reply", "former_front": self._frozen.left_behind.get(number)}])

    def _move(self, request: Message) -> None:
        """Hands the session to a new front in a nested sandbox. If this returns or raises, nothing has changed."""
        assert self._doors
        worker = self._workers.get(_PYTHON)
        pid = worker.pid if worker else None
        if self._workers.keys() - {_PYTHON} or moving.has_other_processes(pid):
            return
        with contextlib.ExitStack() as stack:
            copies = [stack.enter_context(channel_on(self._ask_to_move(worker)).socket).fileno()] if worker else []
            while self._host.is_within_message:
                self._read_host()
            if moving.has_other_processes(pid):  # A thread may have started one before it ended.
                return
            with self._doors.successor() as successor:
                successor.socket.settimeout(2 * THAW_SECONDS)
                self._frozen.hand_over(successor)
                successor.send({"type": "worker", "has_worker": bool(worker)}, copies)
                successor.receive()
        try:
            if worker:
                worker.kill()
                os.waitpid(worker.pid, 0)  # Its locks are free only now.
                worker.drain_output(final=True)
            self._send(self._background.take())
            moving.become_former()
            successor.send({"type": "yours", "inbox": [request, *self._inbox]})
        finally:
            moving.only_reap()

    def _ask_to_move(self, worker: WorkerProcess) -> int:
        """Returns the socket of a copy of the worker that is ready to take its place. Raises `OSError` for none."""
        self._frozen.drop(AT_MOVE)
        self._mover = worker
        if worker.exit_code is None:
            worker.send({"type": "move"})
        self._reactor.schedule(_FREEZE_SECONDS, worker.kill)
        while self._mover and worker.exit_code is None:
            self._reactor.run_once()
        self._reactor.cancel(worker.kill)
        self._frozen.add(AT_MOVE, worker.take_descriptor(), {})
        copy = worker.take_descriptor()
        if copy is None or worker.exit_code is not None:
            raise OSError("the worker cannot move")
        return copy

    def _begin(self, request: Message) -> None:
        try:
            worker = self._workers.get(request["worker"]) or self._start_worker(request["worker"])
        except OSError as error:
            self._send([{"type": "reply", "refusal": f"No process could be started: {error}"}])
            return
        if request["type"] == "snapshot" and isinstance(self._snapshots, SavedSnapshots):
            request["path"] = self._snapshots.path(request["snapshot"])
        elif request["type"] == "start" and worker.name in self._start_from:
            request["path"] = self._start_from.pop(worker.name)
        if worker.name == _PYTHON and (worker.exit_code is not None or request["type"] not in _CHANGE_NOTHING):
            self._frozen.drop(AT_MOVE)
        elif request["type"] == "snapshot":
            self._frozen.reuse_for(request["snapshot"])
        worker.drain_output()
        own = {each.pid for each in self._workers.values()}
        others = {*system.children(os.getpid()), *system.children(worker.pid)} - own
        earlier = (others | own) - {worker.pid}
        self._commands.forget_ended()

        def is_bystander(pid: int) -> bool:
            return pid in earlier or self._commands.owns(pid)

        self._job = FrontJob(request, worker, self._reactor, self._send, self._settings["max_output"], is_bystander)
        if worker.exit_code is not None or (request["type"] == "snapshot" and request["snapshot"] in self._snapshots):
            self._finish(self._job, {})
        else:
            self._send(self._report_kills({}))
            worker.request(request, pipes_shared=bool(others - self._snapshots.pids))

    def _start_worker(self, name: str) -> WorkerProcess:
        def main(channel: Channel) -> None:
            system.allow_measuring()
            if self._confine:
                self._confine()
            workers.run(name, self._settings, channel)

        worker = self._workers[name] = WorkerProcess.start(name, self._reactor, self, main)
        return worker

    def _finish(self, job: FrontJob, reply: Message) -> None:
        messages = job.finish(reply)
        self._job = None
        if job.worker.exit_code is not None:
            _end_with_helpers(self._workers.pop(job.worker.name))
        self._send([*self._background.take(), *self._report_kills(messages[-1]), *messages])

    def _reap(self) -> None:
        os.read(self._child_ended, 4096)
        for pid, status in processes.reap():
            self._on_exit(pid, status)

    def _on_exit(self, pid: int, status: int) -> None:
        self._snapshots.pids.discard(pid)
        self._commands.on_exit(pid, status)
        for worker in [each for each in self._workers.values() if each.pid == pid and each.exit_code is None]:
            worker.drain_messages()
            worker.disconnect()
            worker.exit_code = processes.exit_code(os.waitstatus_to_exitcode(status))
            # An idle worker's end is reported to the next request for it.
            if self._job and self._job.worker is worker:
                self._finish(self._job, {})
            elif self._freezing and self._freezing.worker is worker:
                self._end_freezing(self._freezing, None, None)

    def _send_one(self, message: Message) -> None:
        self._send([message])

    def _send(self, messages: list[Message]) -> None:
        if messages:
            self._host.socket.sendall(b"".join(map(wire.encode, messages)))


def _end_with_helpers(worker: WorkerProcess) -> None:
    """Ends a worker and its helper processes, which its successor could neither talk to nor wait for."""
    worker.kill()
    processes.send_signal(processes.in_session(worker.pid), signal.SIGKILL)
