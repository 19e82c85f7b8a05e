"""Finds the processes that another has started, on a system that has no /proc and gives orphans to init."""

from __future__ import annotations

import contextlib
import os

import psutil


class Descendants:
    """Follows the descendants of one process.

    A process is known by its parent, by its process session, or by a `mark` among its environment's values. One that
    gives up all three between two scans is missed.
    """

    def __init__(self, root: int, mark: str | None = None) -> None:
        self.mark = mark
        self._root = root
        self._known: dict[int, psutil.Process] = {}
        self._others: set[int] = set()
        self._sessions: set[int] = set()

    def expect_session(self, leader: int) -> None:
        """Notes a child that may start a session, and end before the next scan."""
        with contextlib.suppress(psutil.Error):
            self._known[leader] = psutil.Process(leader)
        self._sessions.add(leader)

    def scan(self) -> dict[psutil.Process, int]:
        """Returns each descendant with the id of its parent. For an orphan, that is the root's."""
        pids = set(psutil.pids())
        self._others &= pids
        self._known = {pid: each for pid, each in self._known.items() if each.is_running()}
        new = pids - self._others - self._known.keys() - {self._root}
        self._sessions -= new  # Their leaders have ended, and other processes have their ids.
        found = {pid: place for pid in (*self._known, *new) if (place := _place(pid))}
        while joined := [pid for pid in new & found.keys() if self._is_descendant(*found[pid])]:
            self._known.update({pid: found[pid][0] for pid in joined})
            self._sessions.update(pid for pid in joined if found[pid][2] == pid)
            new.difference_update(joined)
        self._others |= new
        ours = [found[pid] for pid in self._known if pid in found]
        # The root's own session may hold its parent, so only those that descendants have led count.
        self._sessions = self._known.keys() | (self._sessions & {session for _, _, session in ours})
        return {process: parent if parent in self._known else self._root for process, parent, _ in ours}

    def _is_descendant(self, process: psutil.Process, parent: int, session: int) -> bool:
        if parent == self._root or parent in self._known or session in self._sessions:
            return True
        with contextlib.suppress(OSError, psutil.Error):
            return self.mark is not None and self.mark in process.environ().values()
        return False


def _place(pid: int) -> tuple[psutil.Process, int, int] | None:
    """Returns a process with the ids of its parent and its session, or None if it has ended or is hidden."""
    try:
        process = psutil.Process(pid)
        return process, process.ppid(), os.getsid(pid)
    except (OSError, psutil.Error):
        return None
