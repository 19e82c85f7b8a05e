"""Contexts. Each is a session of its own, whose working directory is the sandbox's workspace."""

import asyncio
import secrets
from pathlib import Path

from fastapi import APIRouter, Request
from pydantic import BaseModel

from kernelexec.backends.base import SessionBackend
from kernelexec.background import wait
from kernelexec.errors import UnsupportedError
from kernelexec.servers.http.e2b import access, sandboxes
from kernelexec.servers.http.e2b.paths import HOME, absolute, in_session
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.tokens import scoped_session_id
from kernelexec.session.session import LocalSession

DEFAULT = "default"
_BUILT_IN = {DEFAULT: "python", "default-javascript": "javascript"}
"""These contexts are languages of the sandbox's own session."""
MAX_CONTEXTS = 100


class _NewContext(BaseModel):
    language: str | None = None
    cwd: str | None = None


class _CodeContext(BaseModel):
    id: str
    language: str
    cwd: str


def locate(sandbox: Lease, context_id: str) -> tuple[str, str]:
    """Returns a context's session id and language."""
    if context_id in _BUILT_IN:
        return sandbox.id, _BUILT_IN[context_id]
    if context_id not in sandbox.details["contexts"]:
        raise Refusal(404, f"The sandbox has no context {context_id[:100]}.")
    return context_id, sandbox.details["contexts"][context_id]


def make_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/contexts")

    async def open_workspace(sandbox: Lease, session_id: str, directory: Path | None = None) -> Path:
        return await wait(service.handle(sandbox.scope, session_id, directory).submit(_workspace_of))

    async def discard(sandbox: Lease, context_id: str) -> None:
        sandbox.details["contexts"].pop(context_id, None)
        sandbox.details.get("directories", {}).pop(context_id, None)
        await wait(service.pool.delete(scoped_session_id(sandbox.scope, context_id)))
        sandbox.extra_sessions = [each for each in sandbox.extra_sessions if each != context_id]
        if not sandbox.has_expired:
            service.leases.save(sandbox)

    @router.post("")
    async def create(request: Request, wanted: _NewContext) -> _CodeContext:
        language = service.pool.languages.get(wanted.language or "python").name
        cwd = absolute(in_session(wanted.cwd or HOME))
        sandbox, context_id = access.addressed(service, request), secrets.token_hex(16)
        if len(sandbox.extra_sessions) >= MAX_CONTEXTS:
            raise Refusal(400, f"A sandbox can have {MAX_CONTEXTS} contexts. Remove one first.")
        with service.admit():
            sandbox.extra_sessions.append(context_id)
            try:
                await open_workspace(sandbox, context_id, await open_workspace(sandbox, sandbox.id))
                await service.session(sandbox.scope, context_id).make_directory(in_session(cwd))
                sandbox.details.setdefault("directories", {})[context_id] = cwd
                await sandboxes.configure(service, sandbox, context_id)
                access.addressed(service, request).details["contexts"][context_id] = language
                service.leases.save(sandbox)
            except BaseException:
                await discard(sandbox, context_id)
                raise
        return _CodeContext(id=context_id, language=language, cwd=cwd)

    @router.get("")
    async def list_all(request: Request) -> list[_CodeContext]:
        sandbox = access.addressed(service, request)
        served = await asyncio.to_thread(service.executor.get_supported_languages)
        languages = {each: name for each, name in _BUILT_IN.items() if name in served} | sandbox.details["contexts"]
        return [
            _CodeContext(id=each, language=name, cwd=sandboxes.cwd_of(sandbox, each))
            for each, name in languages.items()
        ]

    @router.post("/{context_id}/restart", status_code=204)
    async def restart(request: Request, context_id: str) -> None:
        sandbox = access.addressed(service, request)
        if context_id in _BUILT_IN and context_id != DEFAULT:
            raise Refusal(400, "The default contexts restart together. Restart the Python one, or use one of your own.")
        with service.admit():
            async with sandboxes.kernel_of(service, sandbox, locate(sandbox, context_id)[0]) as session:
                await session.restart()

    @router.delete("/{context_id}", status_code=204)
    async def remove(request: Request, context_id: str) -> None:
        sandbox = access.addressed(service, request)
        if context_id in _BUILT_IN:
            raise Refusal(400, "The default contexts hold the sandbox's files. They can be restarted, but not removed.")
        await discard(sandbox, locate(sandbox, context_id)[0])

    return router


async def _workspace_of(backend: SessionBackend) -> Path:
    if not isinstance(backend, LocalSession) or backend.uploader:
        raise UnsupportedError(
            "Contexts share a folder. Use an executor whose files are on this server, with no bucket as state_dir"
        )
    return backend.files.layout.workspace
