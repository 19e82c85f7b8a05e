"""The peers as engines, each used as its own documentation shows. Their libraries exist only in their environments."""

import asyncio
import contextlib
import socket
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator
from importlib import import_module
from typing import Any

from benchmarks.engines import TIMEOUT, CellFailed, NewSession, Outcome, Run

LOOPBACK = "127.0.0.1"
Wait = Callable[[Coroutine[Any, Any, Any]], Any]


@contextlib.contextmanager
def autogen(timeout: int = TIMEOUT) -> Iterator[NewSession]:
    executor_type = import_module("autogen_ext.code_executors.jupyter").JupyterCodeExecutor
    block_type = import_module("autogen_core.code_executor").CodeBlock
    token_type = import_module("autogen_core").CancellationToken

    async def execute(executor: Any, code: str) -> Outcome:
        token = token_type()
        try:
            result = await executor.execute_code_blocks([block_type(code=code, language="python")], token)
        except TimeoutError:
            token.cancel()  # Its means of giving up on a cell.
            raise
        if result.exit_code:
            raise CellFailed(f"exit code {result.exit_code}", result.output)
        return Outcome(result.output.strip(), sum(path.suffix == ".png" for path in result.output_files))

    def new_session() -> Run:
        executor = wait(cleanup.enter_async_context(executor_type(timeout=timeout)))
        return lambda code: wait(execute(executor, code))

    with _event_loop() as (wait, cleanup):
        yield new_session


@contextlib.contextmanager
def ipybox(timeout: int = TIMEOUT) -> Iterator[NewSession]:
    """Its quicker way: one gateway and a client for each session. Its `CodeExecutor` starts a gateway for each."""
    gateway_type = import_module("ipybox.kernel_mgr.server").KernelGateway
    client_type = import_module("ipybox.kernel_mgr.client").KernelClient
    with socket.create_server((LOOPBACK, 0)) as free:
        address = {"host": LOOPBACK, "port": free.getsockname()[1]}

    async def execute(client: Any, code: str) -> Outcome:
        result = await client.execute(code, timeout=timeout)
        return Outcome(result.text or "", len(result.images))

    def new_session() -> Run:
        client = client_type(**address, kernel_init_timeout=60)
        cleanup.push_async_callback(client.disconnect)
        wait(client.connect(retries=600, retry_interval=0.1))
        return lambda code: wait(execute(client, code))

    with _event_loop() as (wait, cleanup):
        # The gateway inherits no environment, and would leave files in the home folder.
        wait(cleanup.enter_async_context(gateway_type(**address, env={"JUPYTER_RUNTIME_DIR": tempfile.gettempdir()})))
        yield new_session


@contextlib.contextmanager
def _event_loop() -> Iterator[tuple[Wait, contextlib.AsyncExitStack]]:
    """A loop that runs between calls too, as an application's does."""

    def wait(work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    loop, cleanup = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield wait, cleanup
    finally:
        wait(cleanup.aclose())
        loop.call_soon_threadsafe(loop.stop)
