"""Vertex AI Agent Engine sandboxes. The client's blocking calls are used, as only they work at exit."""

import asyncio
import importlib
import json
import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field

from kernelexec.backends.service import Service
from kernelexec.backends.vendors.sandbox import (
    REQUEST_SECONDS,
    Driver,
    Response,
    Sandbox,
    SandboxGoneError,
    VendorOptions,
    failure,
    in_thread,
)
from kernelexec.backends.vendors.session import VendorPool
from kernelexec.errors import KernelError
from kernelexec.extras import requiring
from kernelexec.options import Arguments

T = TypeVar("T")

logger = logging.getLogger(__name__)

_VENDOR = "Vertex AI"
_LONGEST_TTL = 14 * 24 * 3600
_LONGEST_CELL = 300
_ENDED = ("STATE_DEPROVISIONING", "STATE_TERMINATED", "STATE_DELETED")


class VertexOptions(VendorOptions):
    timeout: Annotated[float, Field(gt=0, le=_LONGEST_CELL)] = 60


class _Account(Arguments):
    project_id: Annotated[str, Field(pattern=r"^[\w.:-]+$")]
    location: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]


class VertexService(Service):
    _options = VertexOptions

    def __init__(self, project_id: str, location: str, credentials: Any, http_options: Any) -> None:
        _Account.check(project_id=project_id, location=location)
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
    max_timeout = _LONGEST_CELL

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._client: Any = None
        self._engine: str | None = None
        self._making_engine = asyncio.Lock()

    async def create(self) -> Sandbox:
        try:
            return await self._create()
        except SandboxGoneError:  # Somebody deleted the engine.
            return await self._create()

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            try:
                await _call(
                    "delete it", lambda: self._client.runtimes.delete(name=engine, force=True, config=_within())
                )
            except SandboxGoneError:
                pass
            except KernelError as error:
                logger.warning("The engine %s is left behind. %s", engine, error)

    async def _create(self) -> Sandbox:
        async with self._making_engine:
            engine = self._engine = self._engine or await _call("create an engine", self._create_engine)
        spec = {"code_execution_environment": {"code_language": "LANGUAGE_PYTHON"}}
        config = {"display_name": "kernelexec", "ttl": f"{_LONGEST_TTL}s", **_within()}
        try:
            name = await _call(
                "create a sandbox",
                lambda: self._client.sandboxes.create(name=engine, spec=spec, config=config).response.name,
            )
        except SandboxGoneError:
            if self._engine == engine:
                self._engine = None
            raise
        return _VertexSandbox(self._client.sandboxes, name)

    def _create_engine(self) -> str:
        self._client = self._client or self._connect()
        return str(self._client.runtimes.create(config={"display_name": "kernelexec", **_within()}).api_resource.name)


class _VertexSandbox(Sandbox):
    def __init__(self, sandboxes: Any, name: str) -> None:
        self.name = name
        self._sandboxes = sandboxes

    async def exchange(self, code: str, uploads: Mapping[str, bytes], wanted: str, seconds: float) -> Response:
        files = [
            {"name": name, "content": data, "mimeType": "application/octet-stream"} for name, data in uploads.items()
        ]

        def execute() -> Response:
            data = {"code": code, "files": files}
            return _read(self._sandboxes.execute_code(name=self.name, input_data=data, config=_within(seconds)).outputs)

        try:
            return await _call("run code", execute)
        except KernelError as error:
            if getattr(error.__cause__, "code", None) in (400, 409) and await self._has_ended():
                raise SandboxGoneError(str(error)) from error
            raise

    async def keep_alive(self, busy_seconds: float) -> None:
        """Does nothing. The service has no call for this, so a sandbox is given the longest life that it can have."""

    async def delete(self) -> None:
        await _call("delete it", lambda: self._sandboxes.delete(name=self.name, config=_within()))

    async def _has_ended(self) -> bool:
        found = await _call("find the sandbox", lambda: self._sandboxes.get(name=self.name, config=_within()))
        return found.state in _ENDED


def _read(chunks: list[Any]) -> Response:
    printed: dict[str, Any] = {}
    files = {}
    for chunk in chunks:
        attributes = (chunk.metadata and chunk.metadata.attributes) or {}
        if name := attributes.get("file_name"):
            files[name.decode(errors="replace").removeprefix("./")] = chunk.data or b""
        elif chunk.mime_type == "application/json":
            printed = json.loads(chunk.data)
    return Response(str(printed.get("msg_out") or ""), str(printed.get("msg_err") or ""), files)


def _within(seconds: float = REQUEST_SECONDS) -> dict[str, Any]:
    """Returns the options for one attempt with a time limit. By default the client waits for ever, and may retry."""
    return {"http_options": {"timeout": math.ceil(seconds * 1000), "retry_options": {"attempts": 1}}}


async def _call(action: str, work: Callable[[], T]) -> T:
    try:
        return await in_thread(work)
    except Exception as error:
        explained = failure(_VENDOR, action, error)
        raise (SandboxGoneError(str(explained)) if getattr(error, "code", None) == 404 else explained) from error
