"""Finds out where a cell ran out of time or memory, and what to try instead."""

from kernelexec.backends.cell import Cell
from kernelexec.kernel import requests
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.replies import Answer, CellReply, StopReply
from kernelexec.session.runtime import Runtime

_SECONDS = 5
_IN_ANY_LANGUAGE = {
    "timeout": "Split the work over several calls, or try it on a sample.",
    "out_of_memory": "Work on less of the data at a time, and free what is no longer needed.",
}
_BY_LANGUAGE = {
    ("bash", "timeout"): "Start a server or a long command in the background, as in `command > log 2>&1 &`.",
    ("sql", "timeout"): "Check that each join has its condition, or try the query on a sample.",
    ("sql", "out_of_memory"): "Select fewer rows and columns, and del Python's variables that are no longer needed.",
}


async def explain(runtime: Runtime, cell: Cell, answer: Answer[CellReply]) -> StopReply:
    """Explains a limit that the cell has met, if any. A worker that has survived it must not be rolled back yet."""
    reason, language = answer.stop_reason or "", cell.language.family
    if reason not in _IN_ANY_LANGUAGE or not answer.reply.started:
        return StopReply()
    if language == PYTHON and runtime.kernel and runtime.settings.provisioner.python_worker == "python":
        request = requests.ExplainStop(reason, cell.code, runtime.history.execution_count, answer.reply.last_words)
        found = await runtime.worker(PYTHON).request(request, _SECONDS)
        is_rollback_due = reason == "out_of_memory" and answer.reply.died is None and runtime.history.is_current
        if not is_rollback_due:
            await runtime.notice_death(PYTHON, found)
        if not found.fault:
            return found.reply
    return StopReply(advice=[_BY_LANGUAGE.get((language, reason), _IN_ANY_LANGUAGE[reason])])
