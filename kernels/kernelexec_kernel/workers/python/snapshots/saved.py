"""Snapshots as files of saved variables, for a worker that may not fork."""

from __future__ import annotations

import os
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import saving

_NOTICE = "The variables came back from a saved copy, since this system cannot keep snapshots in memory."


def take(shell: Any, request: Message) -> Message:
    """Saves the variables to `request["path"]`, and leaves the session as it was."""
    reply = saving.save(shell, request)
    return {"refusal": "the variables are larger than max_file_size"} if reply.get("segments", 1) > 1 else reply


def restore(shell: Any, request: Message) -> Message:
    """Loads a snapshot into a fresh worker. If that fails the worker ends, since it may hold a part of the state."""
    reply = saving.load(shell, request)
    if "refusal" in reply:
        os.write(2, reply["refusal"].encode(errors="replace"))
        os._exit(1)
    return {**reply, "notices": [_NOTICE, *reply.get("notices", ())]}
