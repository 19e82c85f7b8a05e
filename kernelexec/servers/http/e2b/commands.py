"""`commands` and `pty`, as processes of the default context's session."""

import base64
import contextlib
import signal
from collections.abc import AsyncIterator
from typing import Literal

from fastapi import APIRouter
from pydantic import Field

from kernelexec.errors import ProcessError
from kernelexec.models import CommandResult
from kernelexec.models.processes import ProcessInfo
from kernelexec.operations import processes
from kernelexec.servers.http.e2b import sandboxes
from kernelexec.servers.http.e2b.connect import ConnectMessage, Methods, Replies, Reply, SandboxCall
from kernelexec.servers.http.e2b.paths import HOME, in_code, in_session
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

_POLL_SECONDS = 2
_PIECE_BYTES = 2**18
_SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}


class _CommandConfig(ConnectMessage):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None

    @property
    def command(self) -> list[str]:
        # The machine's /etc/profile would take the session's Python and packages off PATH.
        is_login = self.cmd == "/bin/bash" and "-l" in self.args[:2]
        return [self.cmd, "--noprofile", *self.args] if is_login else [self.cmd, *self.args]


class _Size(ConnectMessage):
    rows: int
    cols: int


class _Terminal(ConnectMessage):
    size: _Size


class _StartRequest(ConnectMessage):
    process: _CommandConfig
    pty: _Terminal | None = None
    stdin: bool = True


class _Selector(ConnectMessage):
    pid: int


class _OnCommand(ConnectMessage):
    process: _Selector


class _Resize(_OnCommand):
    pty: _Terminal


class _SendSignal(_OnCommand):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class _Input(ConnectMessage):
    stdin: bytes = b""
    pty: bytes = b""


class _Data(ConnectMessage):
    input: _Input


class _SendInput(_OnCommand, _Data):
    pass


class _StreamInput(ConnectMessage):
    start: _OnCommand | None = None
    data: _Data | None = None


def make_router(service: Service) -> APIRouter:
    methods = Methods(service, "process.Process")
    methods.streaming("Start", _StartRequest, _start)
    methods.streaming("Connect", _OnCommand, _connect)
    methods.unary("List", ConnectMessage, _list)
    methods.unary("Update", _Resize, _update)
    methods.unary("SendSignal", _SendSignal, _send_signal)
    methods.unary("SendInput", _SendInput, _send_input)
    methods.unary("CloseStdin", _OnCommand, _close_stdin)
    methods.collecting("StreamInput", _StreamInput, _stream_input)
    return methods.router


async def _start(call: SandboxCall, wanted: _StartRequest) -> Replies:
    config, sandbox = wanted.process, call.sandbox
    spawn = processes.Spawn.check(
        command=config.command,
        cwd=await in_code(call.service, in_session(config.cwd or HOME)),
        env=config.envs,
        timeout=call.timeout,
        pty=wanted.pty is not None,
    )
    async with sandboxes.kernel_of(call.service, sandbox, sandbox.id):
        process = await call.perform(spawn)
    configs = sandbox.memory.setdefault("commands", {})
    configs[process.id] = config
    for ended in configs.keys() - {each.id for each in await call.perform(processes.ListProcesses())}:
        configs.pop(ended, None)
    with contextlib.suppress(ProcessError):  # It has ended already.
        if wanted.pty:
            await _resize(call, process, wanted.pty.size)
        elif not wanted.stdin:
            await call.perform(processes.WriteProcess(process_id=process.id, close=True))
    async for event in _events(call, process, 0, 0):
        yield {"event": event}


async def _connect(call: SandboxCall, wanted: _OnCommand) -> Replies:
    process = await _find(call, wanted)
    earlier = await call.perform(processes.ReadProcess(process_id=process.id))
    async for event in _events(call, process, earlier.stdout_end, earlier.stderr_end):
        yield {"event": event}


async def _events(call: SandboxCall, process: ProcessInfo, stdout_from: int, stderr_from: int) -> Replies:
    yield {"start": {"pid": process.pid}}
    out, err = ("pty", "pty") if process.pty else ("stdout", "stderr")
    while True:
        call.require_serving()
        positions = {"stdout_from": stdout_from, "stderr_from": stderr_from}
        output = await call.perform(processes.ReadProcess(process_id=process.id, seconds=_POLL_SECONDS, **positions))
        stdout_from, stderr_from = output.stdout_end, output.stderr_end
        gap = f"[{output.missed:,} bytes of output were dropped, since nobody was reading.]\n" if output.missed else ""
        for event in [*_data(err, gap.encode()), *_data(out, output.stdout), *_data(err, output.stderr)]:
            yield event
        if output.exit_code is not None:
            break
        if not (output.stdout or output.stderr):
            yield {"keepalive": {}}
    result = await call.perform(processes.WaitProcess(process_id=process.id, with_output=False))
    assert result
    for event in _data(err, "".join(f"{notice}\n" for notice in result.notices).encode()):
        yield event
    yield _end(result)


def _data(stream: str, content: bytes) -> list[Reply]:
    pieces = (content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES))
    return [{"data": {stream: base64.b64encode(piece).decode()}} for piece in pieces]


def _end(result: CommandResult) -> Reply:
    if result.timed_out:
        raise Refusal(504, "The command was killed at its timeout")
    status = result.reason or f"exit status {result.exit_code}"
    error = {"error": status} if result.exit_code else {}
    return {"end": {"exitCode": result.exit_code, "exited": True, "status": status, **error}}


async def _list(call: SandboxCall, _: ConnectMessage) -> Reply:
    def describe(process: ProcessInfo) -> Reply:
        # One that was started through our own API has no config.
        cmd, *args = ["bash", "-c", process.command] if isinstance(process.command, str) else process.command
        config = call.sandbox.memory.get("commands", {}).get(process.id) or _CommandConfig(cmd=cmd, args=args)
        return {"pid": process.pid, "config": config.model_dump(exclude_none=True)}

    return {"processes": list(map(describe, await call.perform(processes.ListProcesses())))}


async def _update(call: SandboxCall, wanted: _Resize) -> Reply:
    await _resize(call, await _find(call, wanted), wanted.pty.size)
    return {}


async def _send_signal(call: SandboxCall, wanted: _SendSignal) -> Reply:
    process = await _find(call, wanted)
    await call.perform(processes.KillProcess(process_id=process.id, signal=int(_SIGNALS[wanted.signal])))
    if wanted.signal == "SIGNAL_SIGKILL":  # So that a list right afterwards no longer has it.
        await call.perform(processes.WaitProcess(process_id=process.id, seconds=_POLL_SECONDS, with_output=False))
    return {}


async def _send_input(call: SandboxCall, wanted: _SendInput) -> Reply:
    await _write(call, await _find(call, wanted), wanted.input)
    return {}


async def _close_stdin(call: SandboxCall, wanted: _OnCommand) -> Reply:
    await call.perform(processes.WriteProcess(process_id=(await _find(call, wanted)).id, close=True))
    return {}


async def _stream_input(call: SandboxCall, messages: AsyncIterator[_StreamInput]) -> Reply:
    process = None
    async for message in messages:
        if message.start:
            process = await _find(call, message.start)
        elif not process:
            raise Refusal(400, "The first message has to name the process.")
        elif message.data:
            await _write(call, process, message.data.input)
    return {}


async def _find(call: SandboxCall, wanted: _OnCommand) -> ProcessInfo:
    for process in await call.perform(processes.ListProcesses()):
        if process.pid == wanted.process.pid:
            return process
    raise Refusal(404, f"No command with the pid {wanted.process.pid} is running.")


async def _write(call: SandboxCall, process: ProcessInfo, given: _Input) -> None:
    await call.perform(processes.WriteProcess.check(process_id=process.id, data=given.stdin or given.pty))


async def _resize(call: SandboxCall, process: ProcessInfo, size: _Size) -> None:
    await call.perform(processes.ResizeProcess.check(process_id=process.id, rows=size.rows, columns=size.cols))
