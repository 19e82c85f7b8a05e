"""What has to be done when the running cell ends. Most cells make no chart, and then it is nothing."""

from __future__ import annotations

from collections.abc import Callable

Step = Callable[[], list[str]]
"""A step returns the files in which the cell's charts were saved."""

steps: dict[Step, None] = {}


def schedule(step: Step) -> None:
    """Has a step run when the cell ends, once however often it is asked for."""
    steps[step] = None
