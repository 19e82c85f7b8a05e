"""Compiles, outside the sandbox, the installed modules for which kernels have found no bytecode."""

import asyncio
import contextlib
import json
import subprocess
from pathlib import Path

from kernelexec import background
from kernelexec.platforms.template import ENTRY_POINT

# More than any installation has. A cell could otherwise make the host remember any number of made-up paths.
_MOST_FILES = 100_000
_LONGEST_PATH = 500


class Compiler:
    """Runs one compiling process at a time, and gives it each file only once."""

    def __init__(self, python: str, folder: Path) -> None:
        self.folder = folder
        """Bytecode goes here if it cannot be written beside its source. Kernels can only read it."""
        self._python = python
        self._seen: set[str] = set()
        self._waiting: list[str] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._compiling: asyncio.Task[None] | None = None

    def add(self, paths: list[str]) -> None:
        new = {path for path in paths if len(path) <= _LONGEST_PATH} - self._seen
        if new and len(self._seen) < _MOST_FILES:
            self._seen |= new
            self._waiting += new
            if self._compiling is None or self._compiling.done():
                self._compiling = background.start(self._compile())

    async def close(self) -> None:
        self._waiting.clear()
        if self._process:
            self._process.kill()
        if self._compiling:
            await self._compiling

    async def _compile(self) -> None:
        command = [self._python, "-I", str(ENTRY_POINT), "compile", str(self.folder)]
        while self._waiting:
            paths, self._waiting = self._waiting, []
            with contextlib.suppress(OSError):  # Sessions go on compiling for themselves.
                quiet = subprocess.DEVNULL
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/")
                await background.offload(self._process.communicate, json.dumps(paths).encode())
