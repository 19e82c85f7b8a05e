"""Processes as /proc shows them. Any of them may end at any moment."""

from __future__ import annotations

import os
import re
import signal

from kernelexec_kernel.platforms.process import ProcessRecord

_CAPABILITIES = re.compile(rb"^Cap(?:Inh|Prm|Eff):\s+0*[1-9a-f]", re.MULTILINE)
_EXITING = 4
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def read(path: str) -> bytes:
    """Returns a file under /proc, or nothing if its process has gone or is hidden."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def numbers_in(path: str) -> list[int]:
    """Returns the numbered entries of a folder under /proc, or none if its process has gone or is hidden."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{path}") if name.isdigit()]
    except OSError:
        return []


def sizes(path: str) -> dict[bytes, int]:
    """Returns the lines of a file under /proc that give a size, in bytes."""
    lines = (line.split() for line in read(path).split(b"\n") if line.endswith(b" kB"))
    return {words[0][:-1]: 1024 * int(words[1]) for words in lines if len(words) == 3 and words[1].isdigit()}


def parse_stat(content: bytes, path: str = "") -> ProcessRecord | None:
    """Parses the `stat` file of a process or a thread. psutil leaves out its flags, signals and stack."""
    head, _, tail = content.rpartition(b")")
    if not (fields := tail.split()):
        return None
    pid, _, name = head.partition(b" (")
    return ProcessRecord(
        pid=int(pid),
        parent=int(fields[1]),
        started=int(fields[19]) / _TICKS_A_SECOND,
        threads=int(fields[17]),
        state=fields[0],
        name=name,
        group=int(fields[2]),
        session=int(fields[3]),
        is_dying=bool(int(fields[6]) & _EXITING or int(fields[28]) & 1 << signal.SIGKILL - 1),
        reaped_seconds=(int(fields[13]) + int(fields[14])) / _TICKS_A_SECOND,
        lineage=int(fields[25]),
        path=path,
    )


def describe(pid: int) -> ProcessRecord | None:
    """Returns a process, whose start is on CLOCK_BOOTTIME and rounded down to a tick, or None if it has gone."""
    process = parse_stat(read(f"{pid}/stat"), str(pid))
    # If only the first thread has ended, the memory shows under the others.
    if process and process.state in b"ZX" and process.threads > 1 and (others := threads(pid)):
        return others[-1]._replace(pid=pid, name=process.name, started=process.started, threads=process.threads)
    return process


def threads(pid: int) -> list[ProcessRecord]:
    paths = (f"{pid}/task/{each}" for each in numbers_in(f"{pid}/task"))
    return [thread for path in paths if (thread := parse_stat(read(f"{path}/stat"), path))]


def thread_count() -> int:
    """Counts this process's threads, native ones included."""
    return len(numbers_in("self/task"))


def children(pid: int, *, has_one_thread: bool = False) -> list[int]:
    if not _LISTS_CHILDREN:
        return [each.pid for each in map(describe, numbers_in("")) if each and each.parent == pid]
    tasks = [pid] if has_one_thread else numbers_in(f"{pid}/task")
    return [int(child) for task in tasks for child in read(f"{pid}/task/{task}/children").split()]


def has_capabilities(folder: str | int) -> bool:
    """Tells whether the process with this folder in /proc has any capability."""
    return _CAPABILITIES.search(read(f"{folder}/status")) is not None
