"""Vertex AI Agent Engine sandboxes. The client's blocking calls are used, as only they work at exit."""

import asyncio
import contextlib
import functools
import importlib
import json
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field

from kernelexec.errors import KernelError
from kernelexec.extras import requiring
from kernelexec.kernel.languages import PYTHON
from kernelexec.options import Arguments
from kernelexec.remote.service import Service
from kernelexec.remote.vendors.sandbox import (
    REQUEST_SECONDS,
    Driver,
    Response,
    SandboxGoneError,
    VendorOptions,
    VendorSandbox,
    failure,
    in_thread,
)
from kernelexec.remote.vendors.session import VendorPool

T = TypeVar("T")

logger = logging.getLogger(__name__)

OPERATION_SECONDS = 300.0
"""The service has this long to create or resume something."""
_VENDOR = "Vertex AI"
_LONGEST_TTL = 14 * 24 * 3600
LONGEST_CELL = 300
_POLL_SECONDS = 0.5
_ASLEEP = ("STATE_PAUSING", "STATE_PAUSED", "STATE_RESUMING")
_ENDED = ("STATE_STOPPING", "STATE_DEPROVISIONING", "STATE_TERMINATED", "STATE_DELETED")


class VertexOptions(VendorOptions):
    timeout: Annotated[float, Field(gt=0, le=LONGEST_CELL)] = 60


class _VertexAccount(Arguments):
    project_id: Annotated[str, Field(pattern=r"^[\w.:-]+$")]
    location: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]


class VertexService(Service):
    _options = VertexOptions

    def __init__(self, project_id: str, location: str, credentials: Any, http_options: Any) -> None:
        _VertexAccount.check(project_id=project_id, location=location)
        with requiring("vertex", "google-cloud-aiplatform"):
            client = importlib.import_module("agentplatform").Client
        # Made later, as it may look for credentials.
        self._connect = lambda: client(
            project=project_id, location=location, credentials=credentials, http_options=http_options
        )

    def _open_pool(self, options: Arguments) -> VendorPool:
        assert isinstance(options, VertexOptions)
        return VendorPool(_VertexDriver(self._connect), options)


class _VertexDriver(Driver):
    vendor = _VENDOR
    max_transfer = 100_000_000
    max_timeout = LONGEST_CELL
    has_sandbox_per_language = True

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._client: Any = None
        self._engine: str | None = None
        self._making_engine = asyncio.Lock()

    async def create(self, language: str = PYTHON) -> VendorSandbox:
        try:
            return await self._create(language)
        except SandboxGoneError:  # Somebody deleted the engine.
            return await self._create(language)

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            await self._remove(engine)

    async def _create(self, language: str) -> VendorSandbox:
        async with self._making_engine:
            engine = self._engine = self._engine or await self._create_engine()
        sandboxes = self._client.sandboxes
        spec = {"code_execution_environment": {"code_language": f"LANGUAGE_{language.upper()}"}}
        config = {"display_name": "kernelexec", "ttl": f"{_LONGEST_TTL}s", "wait_for_completion": False, **_patiently()}
        try:
            operation = await _call("create a sandbox", lambda: sandboxes.create(name=engine, spec=spec, config=config))
        except SandboxGoneError:
            if self._engine == engine:
                self._engine = None
            raise
        name = await self._created("create a sandbox", operation, sandboxes._get_sandbox_operation)
        return _VertexSandbox(sandboxes, name)

    async def _create_engine(self) -> str:
        # The client's public call waits for the operation without a deadline, and drops its error.
        self._client = self._client or await _call("create an engine", self._connect)
        runtimes, config = self._client.runtimes, {"display_name": "kernelexec", **_patiently()}
        operation = await _call("create an engine", lambda: runtimes._create(config=config))
        return await self._created("create an engine", operation, runtimes._get_agent_operation)

    async def _created(self, action: str, operation: Any, get_operation: Callable[..., Any]) -> str:
        """Waits for an operation, and returns the name of what it made. If it fails, what it began is deleted."""
        poll = functools.partial(get_operation, operation_name=operation.name, config=_patiently())
        try:
            async with _deadline(action):
                while not operation.done:
                    await asyncio.sleep(_POLL_SECONDS)
                    operation = await _call(action, poll)
            if not operation.response:
                raise KernelError(f"{_VENDOR} could not {action}: {operation.error or 'it gave no reason'!s:.1000}")
        except KernelError:
            if (begun := operation.name.partition("/operations/")[0]) != self._engine and "/reasoningEngines/" in begun:
                await self._remove(begun)
            raise
        return str(operation.response.name)

    async def _remove(self, name: str) -> None:
        """Deletes an engine or a sandbox. A failure is only logged."""
        is_sandbox = "/sandboxEnvironments/" in name
        delete = (
            self._client.sandboxes.delete if is_sandbox else functools.partial(self._client.runtimes.delete, force=True)
        )
        try:
            await _call("delete it", lambda: delete(name=name, config=_patiently()))
        except SandboxGoneError:
            pass
        except KernelError as error:
            logger.warning("%s is left behind. %s", name, error)


class _VertexSandbox(VendorSandbox):
    def __init__(self, sandboxes: Any, name: str) -> None:
        self.name = name
        self._sandboxes = sandboxes

    async def exchange(self, code: str, uploads: Mapping[str, bytes], wanted: str, seconds: float) -> Response:
        files = [
            {"name": name, "content": data, "mimeType": "application/octet-stream"} for name, data in uploads.items()
        ]

        def execute() -> Response:
            data = {"code": code, "files": files}
            return _read(self._sandboxes.execute_code(name=self.name, input_data=data, config=_once(seconds)).outputs)

        try:
            return await _call("run code", execute)
        except KernelError as error:
            if getattr(error.__cause__, "code", None) not in (400, 409) or not await self._wake():
                raise
        return await _call("run code", execute)

    async def keep_alive(self, busy_seconds: float) -> None:
        """Does nothing, since each execution renews the sandbox."""

    async def delete(self) -> None:
        await _call("delete it", lambda: self._sandboxes.delete(name=self.name, config=_patiently()))

    async def _wake(self) -> bool:
        """Resumes the sandbox if somebody has paused it, and returns whether that was so."""
        config = {"wait_for_completion": False, **_patiently()}
        async with _deadline("resume the sandbox"):
            state = await self._state()
            was_asleep, has_asked = state in _ASLEEP, False
            while state in _ASLEEP:
                if state == "STATE_PAUSED" and not has_asked:
                    await _call("resume the sandbox", lambda: self._sandboxes.resume(name=self.name, config=config))
                    has_asked = True
                await asyncio.sleep(_POLL_SECONDS)
                state = await self._state()
        return was_asleep

    async def _state(self) -> Any:
        found = await _call("find the sandbox", lambda: self._sandboxes.get(name=self.name, config=_patiently()))
        if found.state in _ENDED:
            raise SandboxGoneError(f"The {_VENDOR} sandbox {self.name} has ended")
        return found.state


def _read(chunks: list[Any]) -> Response:
    printed: dict[str, Any] = {}
    files = {}
    for chunk in chunks:
        attributes = (chunk.metadata and chunk.metadata.attributes) or {}
        if name := attributes.get("file_name"):
            files[name.decode(errors="replace").removeprefix("./")] = chunk.data or b""
        elif chunk.mime_type == "application/json":
            printed = json.loads(chunk.data)
    stdout, stderr = (str(printed.get(name) or "") for name in ("msg_out", "msg_err"))
    return Response(stdout, stderr, files, int(printed.get("exit_status_int") or 0))


def _once(seconds: float) -> dict[str, Any]:
    """Returns the options for one attempt with a time limit. By default the client waits for ever, and may retry."""
    return {"http_options": {"timeout": math.ceil(seconds * 1000), "retry_options": {"attempts": 1}}}


def _patiently() -> dict[str, Any]:
    """Returns the options for a request that runs no code, and so may be repeated while the service is busy."""
    retries = {"attempts": 4, "initial_delay": 0.25, "jitter": 0.25, "http_status_codes": [429, 500, 502, 503, 504]}
    return {"http_options": {"timeout": REQUEST_SECONDS * 1000, "retry_options": retries}}


@contextlib.asynccontextmanager
async def _deadline(action: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(OPERATION_SECONDS):
            yield
    except TimeoutError:
        raise KernelError(f"{_VENDOR} could not {action} within {OPERATION_SECONDS:g} s") from None


async def _call(action: str, work: Callable[[], T]) -> T:
    try:
        return await in_thread(work)
    except Exception as error:
        explained = failure(_VENDOR, action, error)
        raise (SandboxGoneError(str(explained)) if getattr(error, "code", None) == 404 else explained) from error
