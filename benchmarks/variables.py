"""What tracking changes adds to a small call, moving a large frame beside Arrow alone, and paging one."""

import tempfile
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.measuring import expect, in_turns, milliseconds
from benchmarks.report import Figures, by_column, print_table
from kernelexec import BuiltInCodeExecutor

ROWS_IN_A_GIGABYTE = 2**24
STATE = f"""
import numpy as np, pandas as pd
frame = pd.DataFrame(np.ones(({ROWS_IN_A_GIGABYTE}, 8)), copy=False)
globals().update({{f"v{{n}}": [n] for n in range(1000)}})
"""


def main() -> None:
    print_table("A small call, with snapshots off", small_calls())
    print_table("A 1 GB DataFrame, there and back", transfer())
    print_table("A page of 100 rows, of a million", pages())


def small_calls() -> dict[str, Figures]:
    with BuiltInCodeExecutor(max_memory=4096, timeout=300, undo_depth=0) as executor:
        empty, full = executor.session("empty"), executor.session("full")
        expect(full.run(STATE).status, "ok")
        calls = {
            "empty session": partial(empty.run, "x = 1 + 1"),
            "1 GB and 1,000 variables": partial(full.run, "x = 1 + 1"),
            "the same, naming the frame": partial(full.run, "x = len(frame)"),
        }
        times = in_turns({name: partial(milliseconds, call) for name, call in calls.items()}, rounds=200)
    return by_column({"call (ms)": times})


def transfer() -> dict[str, Figures]:
    frame = pd.DataFrame(np.random.default_rng(0).random((8, ROWS_IN_A_GIGABYTE)).T, copy=False)

    def arrow() -> None:
        table = pa.Table.from_pandas(frame)
        with tempfile.NamedTemporaryFile() as file:
            with pa.OSFile(file.name, "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_table(table)
            with pa.OSFile(file.name) as source:
                expect(pa.ipc.open_file(source).read_pandas().shape, frame.shape)

    alone = milliseconds(arrow)
    with BuiltInCodeExecutor(max_memory=6144, timeout=300, undo_depth=0) as executor:
        session = executor.session("a")
        session.run("import pandas, pyarrow")
        ours = milliseconds(lambda: session.set_variable("frame", frame))
        ours += milliseconds(lambda: expect(session.get_variable("frame").shape, frame.shape))
    return {
        "Arrow write and read, in process": {"time (ms)": alone},
        "set_variable and get_variable": {"time (ms)": ours},
    }


def pages() -> dict[str, Figures]:
    numbers = np.random.default_rng(0).random((10**6, 7))
    frame = pd.DataFrame(numbers, columns=list("abcdefg")).assign(text=lambda each: each.a.astype(str))

    def alone(sort: str | None) -> None:
        (frame.sort_values(sort, kind="stable") if sort else frame)[5000:5100].to_json()

    figures = {}
    with BuiltInCodeExecutor() as executor:
        session = executor.session("a")
        session.set_variable("frame", frame)
        for name, sort in {"as it is": None, "sorted by numbers": "a", "sorted by text": "text"}.items():
            page = partial(session.table, "frame", offset=5000, sort=sort)
            calls = {"pandas": partial(milliseconds, partial(alone, sort)), "table": partial(milliseconds, page)}
            figures[f"{name} (ms)"] = in_turns(calls, rounds=7)
    return by_column(figures)
