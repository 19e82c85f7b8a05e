"""The code-running side of a chat backend, and a page for it. It keeps no state, so any worker can answer any request.

    export KERNELEXEC_TOKEN=$(openssl rand -hex 24) KERNELEXEC_URL=http://127.0.0.1:8700
    kernelexec serve --state-dir ~/sessions --max-timeout 900 &
    uvicorn --app-dir examples chat_backend:app --workers 2

Then open http://127.0.0.1:8000. Here the browser sends code, where your backend would send what its model wrote.
There is no login: before others can reach this, check in `chat` that the chat is the user's. docs/deploying.md explains
the rest.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

import kernelexec
from kernelexec import AsyncSession, RemoteCodeExecutor, Script, TablePage

TIMEOUT = 900
TABLE_ROWS = 50
STATUSES = {kernelexec.NotFoundError: 404, kernelexec.LimitError: 413, kernelexec.KernelError: 503}


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with RemoteCodeExecutor(os.environ["KERNELEXEC_URL"]) as app.state.executor:
        yield


async def chat(request: Request, chat_id: str) -> AsyncSession:
    executor: RemoteCodeExecutor = request.app.state.executor
    return executor.async_session(chat_id)


app = FastAPI(lifespan=lifespan)
Chat = Annotated[AsyncSession, Depends(chat)]


@app.exception_handler(kernelexec.KernelExecError)
async def refuse(_: Request, error: Exception) -> JSONResponse:
    status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 400)
    return JSONResponse({"error": str(error)}, status)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("chat.html"))


@app.put("/chats/{chat_id}/files/{path:path}", status_code=204)
async def upload(session: Chat, path: str, request: Request) -> None:
    await session.write_file(path, request.stream())


@app.get("/chats/{chat_id}/files/{path:path}")
async def download(session: Chat, path: str) -> StreamingResponse:
    parts = session.stream_file(path)
    first = await anext(parts)  # Before the response begins, so that a missing file gets its status.

    async def content() -> AsyncIterator[bytes]:
        yield first
        async for part in parts:
            yield part

    # The model wrote this file, so the browser must not show it as a page of this site.
    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(content(), media_type="application/octet-stream", headers=headers)


@app.post("/chats/{chat_id}/runs")
async def run(session: Chat, code: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    return {"id": (await session.submit(code, timeout=TIMEOUT, table_rows=TABLE_ROWS)).id}


@app.get("/chats/{chat_id}/runs")
async def unfinished_runs(session: Chat) -> list[str]:
    """Tells a page that has been reloaded what to rejoin."""
    return [job.id for job in await session.jobs()]


@app.get("/chats/{chat_id}/runs/{run_id}/events")
async def events(session: Chat, run_id: str, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    """Streams output, charts and the result. A browser's EventSource resumes from its last event by itself."""
    job = await session.job(run_id)

    async def lines() -> AsyncIterator[str]:
        number = last_event_id
        async for event in job.events(after=last_event_id):
            number += 1
            yield f"id: {number}\ndata: {event.model_dump_json()}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


@app.post("/chats/{chat_id}/runs/{run_id}/stop")
async def stop(session: Chat, run_id: str) -> bool:
    return await (await session.job(run_id)).cancel()


@app.get("/chats/{chat_id}/tables/{name}")
async def table(
    session: Chat, name: str, offset: int = 0, limit: int = 100, sort: str | None = None, descending: bool = False
) -> TablePage:
    return await session.table(name, offset=offset, limit=limit, sort=sort, descending=descending)


@app.get("/chats/{chat_id}/cells/{cell}/script")
async def script(session: Chat, cell: int) -> Script:
    return await session.script(cell=cell)
