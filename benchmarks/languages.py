"""A small call in each language, beside one in a stock Python kernel."""

from benchmarks.engines import stock
from benchmarks.measuring import expect, milliseconds
from benchmarks.report import print_table
from benchmarks.sessions import CALLS, small_call
from kernelexec import BuiltInCodeExecutor, Session

CELLS = {"javascript": "1 + 1", "bash": "echo $((1 + 1))", "sql": "SELECT 1 + 1 AS n"}
MEASURE = "one small call, back to back (ms)"


def main() -> None:
    with stock() as new_session:
        columns = {"stock Python": {MEASURE: small_call(new_session())}}
    with BuiltInCodeExecutor() as executor:
        executor.manager.warm_up()
        for language in CELLS:
            columns[language] = {MEASURE: _small_call(executor.session(language), language)}
    print_table("Languages", columns)


def _small_call(session: Session, language: str) -> float:
    def call(times: int) -> None:
        for _ in range(times):
            expect("2" in session.run(CELLS[language], language).output, True)

    call(1)
    return milliseconds(lambda: call(CALLS)) / CALLS
