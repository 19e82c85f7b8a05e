"""Clocks and memory."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def in_turns(
    measures: Mapping[str, Callable[[], float]],
    rounds: int,
    pause: float = 0,
    average: Callable[[list[float]], float] = median,
) -> dict[str, float]:
    """The average of each measure. They take turns, so that a drift in the machine's speed falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            time.sleep(pause)
            samples[name].append(measure())
    return {name: average(values) for name, values in samples.items()}


def expect(actual: object, expected: object) -> None:
    """A quick wrong answer is no result."""
    if actual != expected:
        raise RuntimeError(f"expected {expected!r}, got {actual!r}")


def adopt_orphans() -> None:
    """Keeps orphans below this process, where they are counted. The largest template is one, with all its kernels."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def family() -> list[psutil.Process]:
    """This process and all below it: a host and its kernels."""
    return [psutil.Process(), *descendants()]


def private_megabytes(processes: Iterable[psutil.Process]) -> float:
    """Proportional set size, so that a shared page counts once. Mapped files, which all share, are left out."""
    kilobytes = 0
    for process in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
    return kilobytes / 1024


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """To the nanosecond: psutil counts in ticks of 10 ms, which a brief wake-up does not fill."""
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(OSError):
            seconds += time.clock_gettime(~process.pid << 3 | 2)  # What clock_getcpuclockid(3) gives on Linux.
    return seconds


def settle() -> None:
    """Waits until the processes below this one have done their preloading, spares and snapshots, or for 30 s."""
    deadline, used = time.monotonic() + 30, cpu_seconds(descendants())
    while time.monotonic() < deadline:
        time.sleep(0.2)
        before, used = used, cpu_seconds(descendants())
        if abs(used - before) < 0.01:
            return
