"""Lends Python's DataFrames to SQL cells."""

from collections.abc import Collection

from kernelexec.backends.cell import Cell
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.languages.sql import SQL
from kernelexec.kernel.replies import NamesReply
from kernelexec.models.notices import Notice, of_kind
from kernelexec.session.runtime import Runtime


class FrameLender:
    """Passes one session's DataFrames from worker to worker, in a file that the host never reads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_lent = False

    async def lend(self, cell: Cell) -> None:
        if cell.language.family == SQL:
            await self._lend(cell.code, cell.seeds, is_told=not self._has_lent)

    async def lend_for_table(self, language: str, name: str) -> None:
        """Brings SQL up to date for a table that the host reads, or has just set."""
        if language == SQL:
            await self._lend(name, (), is_told=False)

    async def _lend(self, code: str, seeds: Collection[str], *, is_told: bool) -> None:
        """`is_told` says whether SQL need not hear that Python has no frames."""
        runtime = self._runtime
        if PYTHON not in runtime.history.languages and PYTHON not in runtime.archive.parts:
            if not is_told:
                self._has_lent = False
                await self._ask(SQL, requests.ForgetFrames())
            return
        await runtime.prepare(PYTHON, seeds)
        # The SQL worker knows which names it has been told about in this version of Python's state.
        version = runtime.archive.unsaved.version(PYTHON)
        names = await self._ask(SQL, requests.StaleNames(code, version))
        if not (names and runtime.kernel):
            return
        async with transfer.payload(runtime.kernel) as payload:
            written = await self._ask(PYTHON, requests.ExportFrames(names, payload.path_inside))
            if written is None:
                await self._ask(SQL, requests.ForgetFrames())
            else:
                self._has_lent = True
                seeds = runtime.seeds.sent[SQL]
                await self._ask(SQL, requests.ImportFrames(names, payload.path_inside, written, seeds))

    async def _ask(self, language: str, request: requests.Request[NamesReply]) -> list[str] | None:
        """Returns the names in the reply, or None after a failure, which does not keep the cell from running."""
        answer = await self._runtime.ask(language, lambda worker: worker.request(request))
        if problem := answer.fault:
            self._runtime.report.add(Notice("left_out", f"Python's DataFrames could not be handed to SQL: {problem}"))
            return None
        self._runtime.report.add(*of_kind("cell", answer.reply.notices))
        return answer.reply.matches
