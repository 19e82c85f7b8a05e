"""What tracking costs an analysis and a long session, and whether the analyses' results verify."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.analyses import ANALYSES, upload_for, write_data
from benchmarks.measuring import expect, in_turns, milliseconds, settle
from benchmarks.report import Figures, by_column, print_rows, print_table, rounded
from kernelexec import BuiltInCodeExecutor, Session
from kernelexec.session.cells import CellRunner

ROUNDS = 9
LONG_SESSION = 3000
# Tracking has no switch. A worker whose tracer cannot be made goes on without one.
SET_TRACER = """import sys
_server = sys.modules['kernelexec_kernel.workers.python.server']; _server.Tracer = {}; del _server"""
TABLES = "print(*(name for name, it in globals().items() if name[0] != '_' and hasattr(type(it), 'to_csv')))"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, BuiltInCodeExecutor() as executor:
        write_data(data := Path(folder))
        executor.manager.warm_up()
        rows = {}
        for name, cells in ANALYSES.items():
            ways = {way: partial(_analyse, executor, data, cells, way == "tracked") for way in ("untracked", "tracked")}
            rows[name] = in_turns(ways, ROUNDS, average=min)
        print_table("A whole analysis (ms)", by_column(rows))
        print(f"\nMedian ratio: {median(row['tracked'] / row['untracked'] for row in rows.values()):.3f}")
        header = "Verified", "Results", "A script's share of the cells", "A check (ms)"
        print_rows(header, ([name, *map(rounded, _verify(executor, data, it))] for name, it in ANALYSES.items()))
        print_table(f"A session of {LONG_SESSION:,} cells", {"ms": _long_session(executor)})


@contextlib.contextmanager
def _session(executor: BuiltInCodeExecutor, data: Path, cells: list[str]) -> Iterator[Session]:
    with executor.session(uuid.uuid4().hex) as session:
        session.write_file((upload := upload_for(cells, data)).name, upload.read_bytes())
        yield session


def _analyse(executor: BuiltInCodeExecutor, data: Path, cells: list[str], is_tracked: bool) -> float:
    with _session(executor, data, cells) as session, contextlib.ExitStack() as stack:
        if not is_tracked:
            stack.enter_context(mock.patch.object(CellRunner, "observe", mock.AsyncMock(return_value=None)))
        expect(session.run(f"import pandas\n{SET_TRACER.format('_server.Tracer' if is_tracked else None)}").error, None)
        settle()
        return milliseconds(lambda: expect([session.run(cell).error for cell in cells], [None] * len(cells)))


def _verify(executor: BuiltInCodeExecutor, data: Path, cells: list[str]) -> tuple[float, ...]:
    """Verifies each table, each file, and each cell's output and charts."""
    with _session(executor, data, cells) as session:
        results = [session.run(cell) for cell in cells]
        targets: list[dict[str, Any]] = [{"variable": name} for name in session.peek(TABLES).output.split()]
        targets += [{"file": file.path} for result in results for file in result.files]
        targets += [{"cell": each.execution_count} for each in results if each.output or each.images]

        def verify(target: dict[str, Any]) -> None:
            expect((target, session.verify(**target).differences), (target, []))

        times = [milliseconds(partial(verify, target)) for target in targets]
        lengths = [len(session.script(**target).cells) / len(cells) for target in targets]
        return len(targets), median(lengths), median(times)


def _long_session(executor: BuiltInCodeExecutor) -> Figures:
    with executor.session(uuid.uuid4().hex) as session:
        session.run("import pandas as pd; table = pd.DataFrame({'n': range(1000)}); v0 = 0")
        codes = (f"v{number % 50} = v{(number - 1) % 50} + len(table)" for number in range(1, LONG_SESSION))
        times = [milliseconds(partial(session.run, code)) for code in codes]
        return {
            "A cell among the first thousand": median(times[:1000]),
            "A cell among the last thousand": median(times[-1000:]),
            "The script of all cells": milliseconds(lambda: expect(len(session.script(variable="v49").cells), 3000)),
            "A rerun of the last ten": milliseconds(lambda: expect(len(session.rerun({2991: "v40 = 0"})), 10)),
            "A peek": milliseconds(lambda: expect(session.peek("v49").output, "9000\n")),
        }
