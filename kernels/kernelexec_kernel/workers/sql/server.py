"""The SQL worker's loop: one request at a time, each answered once."""

from __future__ import annotations

import functools
from collections.abc import Callable

from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import requests
from kernelexec_kernel.workers.python.compat import tables
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.sql import database, saving
from kernelexec_kernel.workers.sql.catalog import Catalog
from kernelexec_kernel.workers.sql.cells import Cells


def main(channel: Channel, settings: Message, argument: str) -> None:
    connection = database.connect(settings)
    catalog = Catalog(connection)
    handlers: dict[str, Callable[[Message], Message]] = {
        "start": lambda request: {},
        "execute": Cells(connection, catalog, settings).execute,
        "set_variable": catalog.set_variable,
        "get_variable": catalog.get_variable,
        "variables": catalog.list_variables,
        "stale_names": catalog.stale_names,
        "import_frames": catalog.import_frames,
        "forget_frames": catalog.forget_frames,
        "save": functools.partial(saving.save, connection, catalog),
        "load": functools.partial(saving.load, connection, catalog),
    }
    link.connect(channel)
    while True:
        request = link.next_request()
        try:
            try:
                link.arm()
                reply = handlers.get(request["type"], _refuse)(request)
            finally:
                link.disarm()
        except (Exception, KeyboardInterrupt) as error:
            link.disarm()
            database.end_aborted_transaction(connection)
            reply = requests.failure(type(error).__name__, str(error))
        link.send({**reply, "type": "reply", "tables": tables.take_short_forms()})


def _refuse(request: Message) -> Message:
    return {"refusal": f"SQL does not support {request['type']!r}"}
