"""A small call in each language, beside one in a stock Python kernel."""

from functools import partial

from benchmarks.calls import batch, batches_in_turns, small_call
from benchmarks.engines import stock
from benchmarks.measuring import expect, settle
from benchmarks.report import by_column, print_table
from kernelexec import BuiltInCodeExecutor, Session

CELLS = {"javascript": "1 + 1", "bash": "echo $((1 + 1))", "sql": "SELECT 1 + 1 AS n"}


def main() -> None:
    with stock() as new_session, BuiltInCodeExecutor() as executor:
        executor.manager.warm_up()
        batches = {"stock Python": partial(small_call, new_session())}
        batches |= {language: partial(batch, partial(_add, executor.session(language), language)) for language in CELLS}
        settle()
        times = batches_in_turns(batches)
    print_table("Languages", by_column({"one small call, back to back (ms)": times}))


def _add(session: Session, language: str) -> None:
    expect("2" in session.run(CELLS[language], language).output, True)
