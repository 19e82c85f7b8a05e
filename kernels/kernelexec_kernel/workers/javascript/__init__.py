"""The JavaScript and TypeScript worker. This process becomes Node, running `main.cjs`."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from kernelexec_kernel.wire import Channel, Message


def main(channel: Channel, settings: Message, argument: str) -> None:
    """Replaces this process with Node, whose path is `argument`."""
    descriptor = channel.socket.fileno()
    os.set_inheritable(descriptor, True)
    env = {**os.environ, "UV_USE_IO_URING": "0"}  # The sandbox refuses it.
    if os.path.realpath(shutil.which("node") or "") != argument:
        env["PATH"] = os.pathsep.join([os.path.dirname(argument), env.get("PATH", os.defpath)])
    options = json.dumps({"descriptor": descriptor, "allowedModules": settings.get("allowed_modules")})
    try:
        os.execve(argument, [argument, "--expose-internals", str(Path(__file__).with_name("main.cjs")), options], env)
    except OSError as error:
        refusal = (
            f"Node.js at {argument} cannot be started here: {error.strerror}. "
            f"If `node` on PATH is a wrapper, put {os.path.dirname(argument)} before it, so that the sandbox has it."
        )
    channel.send({"type": "ready"})
    while True:
        channel.receive()
        channel.send({"type": "reply", "refusal": refusal})
