"""Snapshots and undo, beside saving the session with dill in a stock kernel."""

import tempfile
import time
from statistics import median

from benchmarks.engines import stock
from benchmarks.measuring import descendants, expect, milliseconds, private_megabytes
from benchmarks.report import Figures, print_table
from kernelexec import BuiltInCodeExecutor, Session

STATE = "import numpy as np, pandas as pd; frame = pd.DataFrame(np.random.rand({megabytes} * 2**14, 8)); version = 1"
SECONDS_TO_SETTLE = 1


def main() -> None:
    for megabytes in (100, 1024):
        print_table(f"{megabytes} MB of state", {"stock, with dill": _dill(megabytes), "default": _ours(megabytes)})


def _dill(megabytes: int) -> Figures:
    with stock() as new_session, tempfile.TemporaryDirectory() as folder:
        run = new_session()
        run(STATE.format(megabytes=megabytes))
        run(f"import dill; path = {folder + '/state'!r}")

        def undo() -> None:
            run("with open(path, 'wb') as file: dill.dump({'frame': frame, 'version': version}, file)")
            run("version = 2\nwith open(path, 'rb') as file: globals().update(dill.load(file))")
            expect(run("version").text, "1")

        return {"undo, until the next cell has answered (ms)": median(milliseconds(undo) for _ in range(3))}


def _ours(megabytes: int) -> Figures:
    with BuiltInCodeExecutor(max_memory=4096, timeout=300) as executor:
        executor.manager.warm_up()
        return _snapshots(executor.session("a"), megabytes)


def _snapshots(session: Session, megabytes: int) -> Figures:
    def settled_megabytes() -> float:
        time.sleep(SECONDS_TO_SETTLE)
        return private_megabytes(descendants())

    def undo() -> float:
        session.run("version = 2")
        time.sleep(SECONDS_TO_SETTLE / 5)
        return milliseconds(session.undo) + milliseconds(lambda: _check(session))

    def snapshot() -> float:
        session.run("pass")
        return milliseconds(lambda: session.get_variable("version"))  # The worker answers once it has forked.

    session.run("pass")
    empty = settled_megabytes()
    expect(session.run(STATE.format(megabytes=megabytes)).status, "ok")
    figures = {"undo, until the next cell has answered (ms)": median(undo() for _ in range(5))}
    figures["snapshot after a cell, and reading a variable (ms)"] = median(snapshot() for _ in range(9))
    figures["memory beyond the state itself (MB)"] = settled_megabytes() - empty - megabytes
    expect(session.run("frame.iloc[:] = 0.0").status, "ok")
    figures["the same, after a cell rewrites all of it (MB)"] = settled_megabytes() - empty - megabytes
    return figures


def _check(session: Session) -> None:
    expect(session.run("version").output, "1\n")
