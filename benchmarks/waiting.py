"""How long a model's calls keep it waiting, through each interface, beside a stock kernel and a warm process."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from benchmarks import engines
from benchmarks.chats import CHATS, FIRST, MODELLING, UPLOAD, write_trips
from benchmarks.engines import BASELINE
from benchmarks.measuring import expect, in_turns, milliseconds, settle
from benchmarks.report import by_column, print_table
from benchmarks.service import serving
from kernelexec import BaseCodeExecutor, BuiltInCodeExecutor, CodeTool, RemoteCodeExecutor

ROUNDS = 5
PAUSE_SECONDS = 0.1
THINKING_SECONDS = 4
ROOT = Path(__file__).parents[1]

Run = Callable[[str], object]
Way = Callable[[], contextlib.AbstractContextManager[Run]]
"""This opens a session that has the upload. Its kernel, or the stock one, may start before the clock does."""


def main() -> None:
    with in_folder_with_trips():
        with contextlib.ExitStack() as stack:
            ways = _ways(stack)
            rows = {"Eight pandas cells, 100 ms apart": time_chats(ways)}
            few = {name: ways[name] for name in (BASELINE, "warm process", "blocking")}
            rows["A dozen cells with SciPy and scikit-learn, back to back"] = _time(few, MODELLING, 0, ROUNDS)
        print_table("A session's calls (ms)", by_column(rows))
        print_table("A new process's first analysis (ms)", by_column(_first_analyses()))


@contextlib.contextmanager
def in_folder_with_trips() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_trips(Path(folder))
        yield


def time_chats(ways: dict[str, Way]) -> dict[str, float]:
    each = [_time(ways, cells, PAUSE_SECONDS, 3) for cells in CHATS.values()]
    return {name: sum(times[name] for times in each) / len(each) for name in ways}


def _time(ways: dict[str, Way], cells: list[str], pause: float, rounds: int) -> dict[str, float]:
    def wait(way: Way) -> float:
        with way() as run:
            settle()
            waits = []
            for cell in cells:
                waits.append(milliseconds(partial(run, cell)))
                time.sleep(pause)
            return sum(waits)

    return in_turns({name: partial(wait, way) for name, way in ways.items()}, rounds)


@contextlib.contextmanager
def stock() -> Iterator[Run]:
    with engines.stock() as new_session:
        yield new_session()


@contextlib.contextmanager
def blocking(executor: BaseCodeExecutor) -> Iterator[Run]:
    with executor.session(uuid.uuid4().hex) as session:
        session.write_file(UPLOAD, Path(UPLOAD))
        yield lambda code: expect(session.run(code).error, None)


def _ways(stack: contextlib.ExitStack) -> dict[str, Way]:
    local, loop = stack.enter_context(BuiltInCodeExecutor()), stack.enter_context(asyncio.Runner())
    port, token, _ = stack.enter_context(serving())
    remote = stack.enter_context(RemoteCodeExecutor(f"http://127.0.0.1:{port}", token))
    portal = stack.enter_context(start_blocking_portal())
    server = StdioServerParameters(command=sys.executable, args=["-m", "kernelexec", "mcp"])
    client = stack.enter_context(portal.wrap_async_context_manager(Client(server)))
    tool = CodeTool(local)
    for executor in (local, remote):
        executor.manager.warm_up()
    exec("\n".join(MODELLING), {})  # Makes this process warm.

    @contextlib.contextmanager
    def warm_process() -> Iterator[Run]:
        namespace: dict[str, object] = {"print": lambda *values: list(map(str, values))}

        def run(code: str) -> None:
            statements, _, last = code.rpartition("\n")
            exec(statements, namespace)
            with contextlib.suppress(SyntaxError):
                repr(eval(last, namespace))
                return
            exec(last, namespace)

        yield run

    @contextlib.contextmanager
    def asynchronous() -> Iterator[Run]:
        with local.session(uuid.uuid4().hex) as session:
            session.write_file(UPLOAD, Path(UPLOAD))
            twin = local.async_session(session.session_id)
            yield lambda code: expect(loop.run(twin.run(code)).error, None)

    @contextlib.contextmanager
    def code_tool() -> Iterator[Run]:
        with local.session(uuid.uuid4().hex) as session:
            session.write_file(UPLOAD, Path(UPLOAD))
            yield lambda code: expect(tool.run({"code": code}, session.session_id).is_error, False)

    @contextlib.contextmanager
    def mcp() -> Iterator[Run]:
        def call(name: str, **arguments: str) -> None:
            expect(portal.call(client.call_tool, name, {"session_id": session_id, **arguments}).is_error, False)

        session_id = uuid.uuid4().hex
        call("write_file", path=UPLOAD, content=Path(UPLOAD).read_text())
        yield lambda code: call("execute_code", code=code)

    return {
        BASELINE: stock,
        "warm process": warm_process,
        "blocking": partial(blocking, local),
        "async": asynchronous,
        "code tool": code_tool,
        "MCP": mcp,
        "HTTP": partial(blocking, remote),
    }


def _output_of(*module: str) -> bytes:
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-m", *module], env=env, capture_output=True, check=True).stdout


def _first_analyses() -> dict[str, dict[str, float]]:
    def in_new_process(engine: str, thinking: float) -> float:
        return float(_output_of("benchmarks.newcomer", engine, str(thinking)))

    def whole(*arguments: str) -> float:
        return milliseconds(lambda: _output_of(*arguments))

    Path("first.py").write_text("\n# %%\n".join(FIRST))
    rows = {}
    for title, thinking in ((f"{THINKING_SECONDS} s after the tool was made", THINKING_SECONDS), ("At once", 0)):
        rows[title] = in_turns(
            {name: partial(in_new_process, name, thinking) for name in (BASELINE, "default")}, ROUNDS
        )
    commands = {BASELINE: ("benchmarks.newcomer", BASELINE, "0"), "default": ("kernelexec", "run", "first.py")}
    rows["`kernelexec run`, to its exit"] = in_turns(
        {it: partial(whole, *each) for it, each in commands.items()}, ROUNDS
    )
    return rows
