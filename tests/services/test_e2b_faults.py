"""The E2B executor against a server that, like E2B's own, is a thin relay to a stock ipykernel."""

import asyncio
import contextlib
import json
import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response, UploadFile
from fastapi.responses import FileResponse, StreamingResponse
from jupyter_client.manager import start_new_async_kernel

from kernelexec import CodeExecutorContext, E2BCodeExecutor

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


def imitation(folder, ready):
    """Interrupts the kernel when a client hangs up, and never ends the stream of a request that the kernel aborted."""
    inboxes, state = {}, {}

    async def relay(client):
        while True:
            message = await client.get_iopub_msg()
            if inbox := inboxes.get(message["parent_header"].get("msg_id")):
                inbox.put_nowait((message["msg_type"], message["content"]))

    @contextlib.asynccontextmanager
    async def lifespan(app):
        manager, client = state["kernel"] = await start_new_async_kernel(kernel_name="python3", cwd=folder)
        relaying = asyncio.create_task(relay(client))
        ready.set()
        yield
        relaying.cancel()
        client.stop_channels()
        await manager.shutdown_kernel(now=True)

    async def lines(code):
        manager, client = state["kernel"]
        inbox = inboxes[client.execute(code, allow_stdin=False)] = asyncio.Queue()
        has_begun = False
        try:
            while True:
                kind, content = await inbox.get()
                has_begun |= kind == "execute_input"
                if kind == "stream":
                    yield json.dumps({"type": content["name"], "text": content["text"], "timestamp": 0}) + "\n"
                elif kind == "error":
                    yield json.dumps({"type": kind, "name": content["ename"], "value": "", "traceback": ""}) + "\n"
                elif has_begun and content.get("execution_state") == "idle":
                    return
        except asyncio.CancelledError:
            state["interrupt"] = asyncio.create_task(manager.interrupt_kernel())
            raise

    app = FastAPI(lifespan=lifespan)

    @app.post("/v2/sandboxes", status_code=201)
    def create():
        return {"templateID": "t", "sandboxID": "s", "clientID": "c", "envdVersion": "0.5.0"}

    @app.post("/sandboxes/s/timeout")
    @app.delete("/sandboxes/s")
    def accept():
        return Response(status_code=204)

    @app.post("/files")
    async def upload(path: str, file: UploadFile):
        (folder / path).write_bytes(await file.read())
        return [{"name": path, "type": "file", "path": path}]

    @app.get("/files")
    def download(path: str):
        return FileResponse(folder / path)

    @app.post("/execute")
    async def execute(request: Request):
        return StreamingResponse(lines((await request.json())["code"]))

    return app


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    ready = threading.Event()
    app = imitation(tmp_path_factory.mktemp("sandbox"), ready)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=5, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            assert ready.wait(120)
            with E2BCodeExecutor("dummy", api_url=url, sandbox_url=url) as opened:
                opened.session("s").run("import asyncio, time\nkept = 42")
                yield opened
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize(
    "waiting",
    ["time.sleep(100)", "await asyncio.sleep(100)", "try: time.sleep(100)\nfinally: time.sleep(0.7)"],
    ids=["sleep", "await", "slow_to_end"],
)
def test_an_interrupt_keeps_the_sandbox(executor, waiting):
    session, code = executor.session("s"), f"print('begun', flush=True)\n{waiting}"
    result = executor.execute(code, "python", CodeExecutorContext("s"), on_stdout=lambda _: session.interrupt())
    assert (result["status"], result["state"]) == ("interrupted", "kept")
    assert session.run("print(kept)").stdout == "42\n"


def test_a_timeout_during_await_keeps_the_sandbox(executor):
    session = executor.session("s")
    result = session.run("await asyncio.sleep(100)", timeout=1)
    assert (result.status, result.state) == ("timeout", "kept")
    assert session.run("print(kept)").stdout == "42\n"
