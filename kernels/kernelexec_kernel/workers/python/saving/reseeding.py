"""Gives a fork random numbers of its own."""

from __future__ import annotations

import random
import sys
from typing import Any

from kernelexec_kernel.wire import Message


def reseed(shell: Any, request: Message) -> Message:
    """Reseeds the global generators of Python, NumPy and PyTorch, and each generator that is a variable."""
    random.seed()
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    if numpy:
        numpy.seed()
    if torch:
        torch.seed()
    for value in list(shell.user_ns.values()):
        if type(value) is random.Random or (numpy and type(value) is numpy.RandomState):
            value.seed()
        elif numpy and type(value) is numpy.Generator:
            value.bit_generator.state = type(value.bit_generator)().state
    return {}
