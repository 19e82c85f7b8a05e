"""The process under test: one executor, driven by JSON lines. It checks nothing itself."""

import asyncio
import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from kernelexec import AsyncSession, BuiltInCodeExecutor, CheckpointInfo, ExecutionResult, KernelExecError
from kernelexec.workspace import monitor

Message = dict[str, Any]


class _Server:
    def __init__(self, options: Message) -> None:
        # The engine's loop and its one inotify instance are meant to outlast executors.
        BuiltInCodeExecutor().close()
        monitor._inotify()
        self._descriptors_at_start = descriptors()
        self._executor = BuiltInCodeExecutor(**options)

    async def serve(self) -> None:
        calls = set()
        while line := await asyncio.to_thread(sys.stdin.readline):
            calls.add(call := asyncio.create_task(self._answer(json.loads(line))))
            call.add_done_callback(calls.discard)

    async def _answer(self, request: Message) -> None:
        began = time.monotonic()
        answer: Message = {"id": request["id"]}
        try:
            async with asyncio.timeout(request.get("cancel_after")) as patience:
                answer["value"] = await self._perform(request, answer)
        except KernelExecError as error:
            answer |= {"error": type(error).__name__, "message": str(error)}
        except Exception:
            answer |= {"error": "cancelled"} if patience.expired() else {"defect": traceback.format_exc()}
        if "first_output" in answer:
            answer["since_first_output"] = time.monotonic() - answer["first_output"]
        _send(answer | {"seconds": time.monotonic() - began})

    async def _perform(self, request: Message, answer: Message) -> object:
        method, arguments = request["method"], request["arguments"]
        if method == "descriptors":
            return [target for _, target in descriptors() - self._descriptors_at_start]
        if method in ("close", "delete"):
            return await asyncio.to_thread(getattr(self._executor.manager, method), **arguments)
        session = self._executor.async_session(request["session"])
        if request.get("streams"):
            return (await _stream(session, request, answer)).to_dict()
        return _as_json(await getattr(session, method)(**arguments))


async def _stream(session: AsyncSession, request: Message, answer: Message) -> ExecutionResult:
    answer["streamed"] = ""

    async def receive(text: str) -> None:
        answer["streamed"] += text
        if "first_output" not in answer:
            answer["first_output"] = time.monotonic()
            _send({"id": request["id"], "has_begun": True})

    return await session.run(**request["arguments"], on_stdout=receive)


def _as_json(value: Any) -> object:
    if isinstance(value, ExecutionResult):
        return value.to_dict()
    if isinstance(value, CheckpointInfo):
        return value.execution_count
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, list):
        return [variable.name for variable in value]
    if hasattr(value, "columns"):
        return max(value.n.tolist(), default=0)
    return None if isinstance(value, AsyncSession) else value


def descriptors() -> set[tuple[str, str]]:
    found = set()
    for link in list(Path("/proc/self/fd").iterdir()):
        try:
            found.add((link.name, os.readlink(link)))
        except FileNotFoundError:
            continue
    return found


def _send(message: Message) -> None:
    print(json.dumps(message), flush=True)


async def _main() -> None:
    # Warnings are expected under faults. Anything else on stderr fails the soak.
    logging.basicConfig(level=logging.ERROR)
    await _Server(json.loads(sys.argv[1])).serve()


if __name__ == "__main__":
    asyncio.run(_main())
