"""Gives a fork random numbers of its own."""

from __future__ import annotations

import random
import secrets
import sys
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python.compat import random_state


def reseed(shell: Any, request: Message) -> Message:
    """Reseeds the generators that no cell seeded. With `seeded_too`, also the global ones and each variable."""
    numpy, torch, seeded_too = sys.modules.get("numpy.random"), sys.modules.get("torch"), request["seeded_too"]
    if seeded_too:
        for module in filter(None, (random, numpy, torch)):
            module.seed()
    random_state.reseed_libraries()
    random_state.reseed_numpy_objects()
    for value in list(shell.user_ns.values()):
        if torch and type(value) is torch.Generator:
            if seeded_too or value.initial_seed() == torch.Generator().initial_seed():
                value.seed()
        elif seeded_too and (type(value) is random.Random or (numpy and type(value) is numpy.RandomState)):
            value.seed()
        elif seeded_too and numpy and type(value) is numpy.Generator:
            random_state.reseed_bit_generator(value.bit_generator, secrets.randbits(128))
    return {}
