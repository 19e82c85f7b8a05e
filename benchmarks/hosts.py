"""An engine in a host process of its own, to have its own environment, be weighed alone and be ended when stuck."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.engines import TIMEOUT

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Contender:
    engine: str
    """An `Engine`, as `module:name`."""
    python: str = sys.executable


STOCK = Contender("benchmarks.engines:stock")
DEFAULT = Contender("benchmarks.engines:default")


@dataclass
class Host:
    contender: Contender
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def start(self, timeout: int = TIMEOUT) -> float:
        return float(self.ask("start", self.contender.engine, timeout))

    def ask(self, method: str, *arguments: object, patience: float = TIMEOUT) -> Any:
        """Calls a method of the host's `Probe`."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
        self.process.stdin.flush()
        if not select.select([self.process.stdout], [], [], patience)[0]:
            raise TimeoutError(f"{self.contender.engine} did not answer {method} in {patience} s")
        if not (reply := self.process.stdout.readline()):
            self.log.seek(0)
            raise RuntimeError(f"{self.contender.engine} failed:\n{self.log.read()[-4000:].decode(errors='replace')}")
        return json.loads(reply)


@contextlib.contextmanager
def hosted(contender: Contender) -> Iterator[Host]:
    """Leaves no process or temporary file, whatever state the engine is in."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        # The path is not set through the environment, which kernels would inherit.
        serve = "import sys; sys.path.insert(0, sys.argv[1]); from benchmarks.probe import serve; serve()"
        with subprocess.Popen(
            [contender.python, "-c", serve, ROOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            env=os.environ | {"TMPDIR": folder},
            start_new_session=True,
        ) as process:
            try:
                yield Host(contender, process, log)
            finally:
                _kill_tree(psutil.Process(process.pid))


def _kill_tree(root: psutil.Process) -> None:
    root.suspend()  # Or it would replace the kernels that it loses.
    while living := [child for child in root.children(recursive=True) if _is_living(child)]:
        for child in living:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    root.kill()


def _is_living(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
