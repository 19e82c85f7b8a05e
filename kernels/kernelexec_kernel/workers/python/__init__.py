"""The Python worker: ipykernel's shell on one thread, with no sockets or threads of its own.

The imports are lazy because a stock ipykernel uses some of this package's modules, and must not get the rest.
"""

from __future__ import annotations

from collections.abc import Callable

from kernelexec_kernel.wire import Channel, Message

__all__ = ["extend_template", "main", "prepare"]


def prepare() -> list[Callable[[], object]]:
    from kernelexec_kernel.workers.python import preload, server  # noqa: F401  (so that no fork has to import it)

    return preload.prepare()


def extend_template(request: Message) -> Message:
    from kernelexec_kernel.workers.python import preload

    return preload.extend_template(request)


def main(channel: Channel, settings: Message, argument: str) -> None:
    from kernelexec_kernel.workers.python import server

    server.main(channel, settings, argument)
