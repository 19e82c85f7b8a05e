"""Clocks and memory."""

import time
from collections.abc import Callable

import psutil


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def expect(actual: object, expected: object) -> None:
    """A quick wrong answer is no result."""
    if actual != expected:
        raise RuntimeError(f"expected {expected!r}, got {actual!r}")


def descendants_megabytes() -> float:
    """Proportional set size, so that a page counts once however many of the processes share it."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)) / 2**20
