"""The limits on processes and threads."""

import signal
from collections import Counter

from kernelexec.kernel.limits import tree
from kernelexec.kernel.limits.budget import Limits
from kernelexec.kernel.limits.tree import Census, Process, Tree

# Taking a snapshot makes processes that do not have their name yet. So a small excess has to last.
_SMALL_EXCESS = 2
_GRACE_SECONDS = 0.25
_STOPPING_ROUNDS = 20


def excess(census: Census, limits: Limits) -> str | None:
    """The limit that was passed, if any."""
    settled = tree.now() - _GRACE_SECONDS
    young = sum(each.started > settled for each in census.running)
    if len(census.running) - min(young, _SMALL_EXCESS) > limits.processes:
        return f"limit of {limits.processes} processes (max_processes)"
    if sum(_tasks(census).values()) > limits.tasks:
        return f"limit of {limits.tasks} threads and processes together (which grows with max_processes)"
    return None


def end_runaways(processes: Tree, census: Census, limits: Limits, since: float) -> None:
    """Kills what was started after `since`, and as much more as it takes to fit the limits."""
    victims: dict[int, Process] = {}
    try:
        # Stopped first, or each that dies would only make room for the others' children.
        for _ in range(_STOPPING_ROUNDS):
            new = [each for each in _runaways(census, limits, since) if each.pid not in victims]
            if not new:
                break
            for each in new:
                victims[each.pid] = each
                tree.send(each, signal.SIGSTOP)
            census = processes.census()
    finally:
        processes.kill(victims.values())


def _runaways(census: Census, limits: Limits, since: float) -> list[Process]:
    by_age = sorted(census.running, key=lambda each: (each.started, each.pid))
    kept = [each for rank, each in enumerate(by_age) if each.started <= since and rank < limits.processes]
    tasks = _tasks(census)
    kept.sort(key=lambda each: tasks[each.pid])
    while sum(tasks[each.pid] for each in kept) > limits.tasks:
        kept.pop()
    return list(set(by_age) - set(kept))


def _tasks(census: Census) -> Counter[int]:
    """The ids that each process takes up: its threads, and children that it has not waited for."""
    tasks = Counter(each.parent for each in census.zombies)
    tasks.update({each.pid: each.threads for each in census.running})
    tasks.update({each.pid: each.threads - 1 for each in [*census.frozen, census.front] if each})
    return tasks
