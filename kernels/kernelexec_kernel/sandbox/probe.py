"""Finds out which ways of confining a kernel work here, by trying them. Prints the fault of each, or null, as JSON."""

from __future__ import annotations

import json
import os

from kernelexec_kernel import processes
from kernelexec_kernel.sandbox.confinement import Confinement


def main() -> None:
    print(json.dumps({isolation: _try(isolation) for isolation in ("namespaces", "landlock")}))


def _try(isolation: str) -> str | None:
    reader, writer = os.pipe()
    limits = {"max_open_files": 256, "max_file_bytes": 2**20, "max_tasks": 256}
    files = {"exposures": [], "configuration": [], "home": "/", "workspace": "/", "workspace_aliases": []}

    def front(confinement: Confinement) -> None:
        confinement.in_front()
        if confinement.in_child:
            confinement.in_child()
        os.write(writer, b"works")

    def keeper() -> None:
        confinement = Confinement({"isolation": isolation, "network": False, **files, **limits})
        confinement.in_keeper(confinement.spawn_front(lambda: front(confinement)))
        os.wait()

    def with_errors_reported() -> None:
        os.dup2(writer, 2)
        keeper()

    child = processes.spawn(with_errors_reported)
    os.close(writer)
    with open(reader) as pipe:
        report = pipe.read().strip()
    os.waitpid(child, 0)
    return None if report == "works" else report.rpartition("\n")[2] or "the attempt was killed"
