"""The snapshots that the front holds for the host, by number."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import socket
from collections.abc import Callable, Collection, Iterator

from kernelexec_kernel.front.moving import FrontDoors
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.wire import Channel, Message, ProtocolError

THAW_SECONDS = 20  # A snapshot that has gone says so at once, so only a stalled machine waits this long.
GONE = (KeyError, OSError, EOFError, ProtocolError)
"""Talking to a process that has ended, or that a cell has damaged, raises one of these."""
AT_MOVE = -1
"""This is the number of a snapshot that the worker took as it moved. It is kept until the worker's state changes."""


def channel_on(descriptor: int) -> Channel:
    """Returns a channel to another process, which cannot hold this one up for good."""
    channel = Channel(socket.socket(fileno=descriptor))
    channel.socket.settimeout(THAW_SECONDS)
    return channel


class FrozenSnapshots:
    """Snapshots that are sleeping forks of the worker. Each stays in the sandbox in which it was taken."""

    def __init__(self, reactor: Reactor, doors: FrontDoors | None, report: Callable[[Message], None]) -> None:
        self._reactor = reactor
        self._doors = doors
        self._report = report
        self._channels: dict[int, Channel] = {}
        self._savers: set[Channel] = set()
        self._moves = 0
        self.left_behind: dict[int, int] = {}
        """For each snapshot that is with a former front, this says how many fronts came before that one."""
        self.pids: set[int] = set()
        """These are the known processes of snapshots, until they are reaped."""

    def __contains__(self, number: int) -> bool:
        return number in self._channels

    def add(self, number: int, descriptor: int | None, reply: Message) -> None:
        if descriptor is None:
            return
        self._channels[number] = channel_on(descriptor)
        if pid := reply.get("pid"):
            self.pids.add(pid)

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in [each for each in self._channels if each not in numbers and each != AT_MOVE]:
            self.drop(number)

    def drop(self, number: int) -> None:
        if number in self._channels:
            self._channels.pop(number).close()
            self.left_behind.pop(number, None)

    def reuse_for(self, number: int) -> None:
        """Lets the snapshot from the move stand for a new one, so that more branches need no other move."""
        same = self._channels.get(AT_MOVE)
        if same and number not in self and not select.select([same.socket], [], [], 0)[0]:  # Or it has ended.
            self.add(number, os.dup(same.socket.fileno()), {})
            self.left_behind[number] = self.left_behind[AT_MOVE]

    def thaw(self, number: int) -> tuple[int, socket.socket] | None:
        """Returns the pid and socket of a new worker, or None if the snapshot has gone."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(*GONE), self._here(number) as snapshot:
            snapshot.send({"type": "thaw"}, [theirs.fileno()])
            return snapshot.receive()["pid"], ours
        ours.close()
        self.drop(number)
        return None

    def branch(self, number: int, descriptor: int) -> None:
        """Has a copy of a snapshot move to the sandbox whose front is at the other end of a socket."""
        with contextlib.suppress(*GONE):
            self._channels[number].send({"type": "branch"}, [descriptor])
        os.close(descriptor)

    def save(self, request: Message) -> None:
        """Has a snapshot write its variables to a file, while the worker goes on with other requests."""
        ours, theirs = socket.socketpair()  # If the snapshot has gone, this is simply at its end.
        with theirs, contextlib.suppress(*GONE), self._here(request["snapshot"]) as snapshot:
            snapshot.send({**request, "type": "save"}, [theirs.fileno()])
        self._follow_saver(Channel(ours))

    def hand_over(self, successor: Channel) -> None:
        """Sends the next front all that `take_over` needs."""
        for number, channel in self._channels.items():
            message = {"type": "snapshot", "number": number, "moves": self.left_behind.get(number, self._moves)}
            successor.send(message, [channel.socket.fileno()])
        for saver in self._savers:
            successor.send({"type": "saver"}, [saver.socket.fileno()])
        successor.send({"type": "all", "moves": self._moves + 1})

    def take_over(self, predecessor: Channel) -> None:
        while (message := predecessor.receive())["type"] != "all":
            descriptor = predecessor.descriptors.popleft()
            if message["type"] == "saver":
                self._follow_saver(Channel.on(descriptor))
            else:
                self.add(message["number"], descriptor, {})
                self.left_behind[message["number"]] = message["moves"]
        self._moves = message["moves"]

    def _follow_saver(self, saver: Channel) -> None:
        def read() -> None:
            try:
                messages = saver.read()
            except (EOFError, ProtocolError):
                messages = [{"died": 1}]
            if messages:
                self._reactor.forget(saver.socket.fileno())
                self._savers.remove(saver)
                saver.close()
                self._report({**messages[0], "type": "saved"})

        self._savers.add(saver)
        self._reactor.watch(saver.socket.fileno(), read)

    @contextlib.contextmanager
    def _here(self, number: int) -> Iterator[Channel]:
        """Yields a snapshot, or if it was left behind, a copy of it that has followed the session to this sandbox."""
        if not (self._doors and number in self.left_behind):
            yield self._channels[number]
            return
        ours, theirs = socket.socketpair()
        with contextlib.closing(channel_on(ours.detach())) as copy:
            with theirs:
                self._channels[number].send({"type": "follow"}, [theirs.fileno()])
            self.pids.add(self._doors.admit(copy, is_from_parent=False))
            yield copy


class SavedSnapshots:
    """Snapshots that are files of saved variables, for a worker that may not fork."""

    def __init__(self, folder: str, most_bytes: float, report: Callable[[Message], None]) -> None:
        self._report = report
        self._folder = folder
        self._most_bytes = most_bytes
        self._replies: dict[int, Message] = {}
        self.pids: set[int] = set()

    def __contains__(self, number: int) -> bool:
        return number in self._replies and os.path.isfile(self.path(number))

    def path(self, number: int) -> str:
        return os.path.join(self._folder, f"snapshot-{number}")

    def add(self, number: int, descriptor: int | None, reply: Message) -> None:
        """Takes the file that a worker has written, if it is whole. The oldest make room for it."""
        self._replies[number] = reply
        kept: list[int] = []
        room = self._most_bytes
        for each in sorted(filter(self.__contains__, self._replies), reverse=True):
            if self._replies[each].get("segments") == 1:
                room -= os.path.getsize(self.path(each))
                if room >= 0 or not kept:
                    kept.append(each)
        self.keep_only(kept)

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in [each for each in self._replies if each not in numbers]:
            del self._replies[number]
            with contextlib.suppress(OSError):
                os.unlink(self.path(number))

    def save(self, request: Message) -> None:
        """Copies a snapshot to the file that the host has asked for."""
        try:
            reply = self._replies[request["snapshot"]]
            shutil.copyfile(self.path(request["snapshot"]), request["path"])
        except (KeyError, OSError) as error:
            reply = {"refusal": f"the snapshot could not be copied: {error}"}
        self._report({**reply, "type": "saved"})
