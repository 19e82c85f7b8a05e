"""The engines under test, behind one small interface. Each imports its library only when it is opened."""

import contextlib
import subprocess
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

TIMEOUT = 300


@dataclass
class Outcome:
    text: str
    images: int


class CellFailed(Exception):
    """The engine returned a result that reports a failure, as opposed to raising an error of its own."""

    def __init__(self, kind: str, detail: object) -> None:
        super().__init__(kind, detail)
        self.kind = kind


Run = Callable[[str], Outcome]
"""Runs a cell in one session, and raises if it fails."""
NewSession = Callable[[], Run]


class Engine(Protocol):
    def __call__(self, timeout: int = TIMEOUT) -> contextlib.AbstractContextManager[NewSession]: ...


@contextlib.contextmanager
def stock(timeout: int = TIMEOUT) -> Iterator[NewSession]:
    from jupyter_client.manager import start_new_kernel

    def start() -> tuple[Any, Any]:
        return start_new_kernel(kernel_name="python3", stderr=subprocess.DEVNULL)

    def new_session() -> Run:
        try:
            manager, client = start()
        except RuntimeError:  # In a burst, another kernel can take the port that was picked for this one.
            manager, client = start()
        cleanup.callback(manager.shutdown_kernel, now=True)
        cleanup.callback(client.stop_channels)

        def run(code: str) -> Outcome:
            messages: list[dict[str, Any]] = []
            try:
                reply = client.execute_interactive(
                    code, output_hook=messages.append, timeout=timeout, stop_on_error=False
                )
            except TimeoutError:
                manager.interrupt_kernel()  # jupyter-client leaves this to its caller.
                raise
            if reply["content"]["status"] != "ok":
                raise CellFailed(reply["content"]["status"], reply["content"])
            contents = [message["content"] for message in messages]
            bundles = [content.get("data", {"text/plain": content.get("text", "")}) for content in contents]
            text = "".join(bundle.get("text/plain", "") for bundle in bundles)
            return Outcome(text.strip(), sum("image/png" in bundle for bundle in bundles))

        return run

    with contextlib.ExitStack() as cleanup:
        yield new_session


def ours(executor_name: str, **options: Any) -> Engine:
    @contextlib.contextmanager
    def engine(timeout: int = TIMEOUT) -> Iterator[NewSession]:
        import kernelexec

        def new_session() -> Run:
            context = kernelexec.CodeExecutorContext(uuid.uuid4().hex)

            def run(code: str) -> Outcome:
                result = executor.execute(code, "python", context)
                if result["status"] != "ok":
                    raise CellFailed(result["status"], result["errors"])
                return Outcome(result["output"].strip(), len(result["images"]))

            return run

        with getattr(kernelexec, executor_name)(timeout=timeout, **options) as executor:
            yield new_session

    return engine


BASELINE = "stock"
local = ours("UnsafeLocalCodeExecutor", undo_depth=0)
sandboxed = ours("BuiltInCodeExecutor", undo_depth=0)
default = ours("BuiltInCodeExecutor")
