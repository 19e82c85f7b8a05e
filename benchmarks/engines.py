"""The engines under test, behind one small interface. Each imports its library only when it is opened."""

import contextlib
import subprocess
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Outcome:
    text: str
    images: int


Run = Callable[[str], Outcome]
"""Runs a cell in one session, and raises if it fails."""
NewSession = Callable[[], Run]
Engine = Callable[[], contextlib.AbstractContextManager[NewSession]]


@contextlib.contextmanager
def stock() -> Iterator[NewSession]:
    from jupyter_client.manager import start_new_kernel

    def new_session() -> Run:
        manager, client = start_new_kernel(kernel_name="python3", stderr=subprocess.DEVNULL)
        cleanup.callback(manager.shutdown_kernel, now=True)
        cleanup.callback(client.stop_channels)

        def run(code: str) -> Outcome:
            messages: list[dict[str, Any]] = []
            reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)
            if reply["content"]["status"] != "ok":
                raise RuntimeError(reply["content"])
            bundles = [message["content"].get("data", {}) for message in messages]
            text = "".join(bundle.get("text/plain", "") for bundle in bundles)
            return Outcome(text, sum("image/png" in bundle for bundle in bundles))

        return run

    with contextlib.ExitStack() as cleanup:
        yield new_session


def ours(executor_name: str, **options: Any) -> Engine:
    @contextlib.contextmanager
    def engine() -> Iterator[NewSession]:
        import kernelexec

        def new_session() -> Run:
            context = kernelexec.CodeExecutorContext(uuid.uuid4().hex)

            def run(code: str) -> Outcome:
                result = executor.execute(code, "python", context)
                if result["status"] != "ok":
                    raise RuntimeError(result["errors"])
                return Outcome(result["output"].strip(), len(result["images"]))

            return run

        with getattr(kernelexec, executor_name)(timeout=300, **options) as executor:
            yield new_session

    return engine


BASELINE = "stock"
ENGINES: dict[str, Engine] = {
    BASELINE: stock,
    "local": ours("UnsafeLocalCodeExecutor", undo_depth=0),
    "sandboxed": ours("BuiltInCodeExecutor", undo_depth=0),
    "default": ours("BuiltInCodeExecutor"),
}
