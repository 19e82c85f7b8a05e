"""The soak's end of a host process."""

import asyncio
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

Message = dict[str, Any]

_LONGEST_LINE = 2**26


class Host:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self.complaints = ""
        """What it wrote to stderr."""
        self._process = process
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[asyncio.Future[Message], Callable[[], object]]] = {}
        self._reading = asyncio.gather(self._read_answers(), self._read_complaints())

    @classmethod
    async def start(cls, options: Mapping[str, object], temporary: Path) -> Self:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "soak.host", json.dumps(options)),
            env={**os.environ, "TMPDIR": str(temporary)},
            cwd=Path(__file__).parent.parent,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            limit=_LONGEST_LINE,
        )
        return cls(process)

    async def ask(
        self, method: str, arguments: Message, on_begun: Callable[[], object] = lambda: None, **details: object
    ) -> Message:
        """The answer has a `value`, an `error` or a `defect`. If the host ends first, the error is "host ended"."""
        assert self._process.stdin and self._process.stdout
        if self._process.stdout.at_eof():
            return {"error": "host ended"}
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        self._waiting[number] = answer, on_begun
        request = {"id": number, "method": method, "arguments": arguments, **details}
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return dict(await answer)

    async def end(self, *, kill: bool) -> int:
        """Returns its exit code."""
        assert self._process.stdin
        if kill:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        self._process.stdin.close()
        await asyncio.shield(self._reading)
        return await self._process.wait()

    async def _read_answers(self) -> None:
        assert self._process.stdout
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            if message.get("has_begun"):
                self._waiting[message["id"]][1]()
            else:
                self._deliver(message["id"], message)
        for number in list(self._waiting):
            self._deliver(number, {"error": "host ended"})

    def _deliver(self, number: int, message: Message) -> None:
        answer = self._waiting.pop(number)[0]
        if not answer.cancelled():
            answer.set_result(message)

    async def _read_complaints(self) -> None:
        assert self._process.stderr
        while text := await self._process.stderr.read(2**16):
            self.complaints += text.decode(errors="replace")
