"""Lends Python's DataFrames to SQL cells, and SQL's tables to Python cells."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from kernelexec.backends.cell import Cell
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.languages.sql import SQL
from kernelexec.kernel.replies import NamesReply
from kernelexec.models.notices import Notice, of_kind
from kernelexec.session.runtime import Runtime

_Names = TypeVar("_Names", bound=NamesReply)


class FrameLender:
    """Passes one session's DataFrames from worker to worker, in a file that the host never reads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_lent = False

    async def lend(self, cell: Cell, timeout: float) -> list[str]:
        """Returns why tables that the cell reads are missing, if any are."""
        if cell.language.family == SQL:
            await self._lend(cell.code, cell.seeds, is_told=not self._has_lent)
        elif cell.language.family == PYTHON and self._has(SQL):
            return await self._borrow(cell.code, cell.seeds, timeout)
        return []

    async def lend_for_table(self, language: str, name: str) -> None:
        """Brings a language up to date for a table that the host reads, or has just set."""
        if language == SQL:
            await self._lend(name, (), is_told=False)
        elif language == PYTHON and self._has(SQL):
            self._runtime.report.add(*of_kind("left_out", await self._borrow(name, (), None)))

    def _has(self, language: str) -> bool:
        return language in self._runtime.history.languages or language in self._runtime.archive.parts

    async def _borrow(self, code: str, seeds: Collection[str], timeout: float | None) -> list[str]:
        runtime = self._runtime
        await runtime.prepare(PYTHON, seeds)
        wanted = await self._ask(PYTHON, requests.WantedTables(code))
        changed = await self._ask(SQL, requests.ChangedTables(wanted.stamps)) if wanted and wanted.stamps else None
        if not (wanted and changed and changed.names):
            return []
        await self._lend(" ".join(changed.names), (), is_told=False)  # For views, and to see which is newer.
        if not (kernel := runtime.kernel):
            return []
        room = None if kernel.max_memory == math.inf else int(kernel.max_memory)
        async with transfer.payload(kernel) as payload:
            request = requests.ExportTables(changed.names, wanted.names, payload.path_inside, room)
            exported = await runtime.ask(SQL, lambda worker: worker.request(request, timeout))
            problems = exported.reply.notices
            if fault := exported.fault:  # Python must still give up what is stale.
                problems = [f"Python could not read {_listed(changed.names)} from SQL: {fault}."]
                if not await self._ask(SQL, replace(request, read=[])):
                    return problems
            taken = await self._ask(PYTHON, requests.ImportTables(payload.path_inside))
            if taken and taken.names and await kernel.guard.is_over_memory():
                for name in taken.names:
                    await runtime.worker(PYTHON).request(requests.UnsetVariable(name))
                problems = [
                    *problems,
                    f"Python could not read {_listed(taken.names)} from SQL within the session's memory limit of "
                    f"{kernel.max_memory / 2**20:,.0f} MB. Make a smaller table in SQL, or `del` other variables.",
                ]
        await runtime.apply(runtime.history.assigned(PYTHON))
        return problems

    async def _lend(self, code: str, seeds: Collection[str], *, is_told: bool) -> None:
        """`is_told` says whether SQL need not hear that Python has no frames."""
        runtime = self._runtime
        if not self._has(PYTHON):
            if not is_told:
                self._has_lent = False
                await self._ask(SQL, requests.ForgetFrames())
            return
        await runtime.prepare(PYTHON, seeds)
        # The SQL worker knows which names it has been told about in this version of Python's state.
        version = runtime.archive.unsaved.version(PYTHON)
        stale = await self._ask(SQL, requests.StaleNames(code, version))
        if not (stale and (names := stale.names) and runtime.kernel):
            return
        async with transfer.payload(runtime.kernel) as payload:
            written = await self._ask(PYTHON, requests.ExportFrames(names, payload.path_inside))
            if written is None:
                await self._ask(SQL, requests.ForgetFrames())
            else:
                self._has_lent = True
                seeds = runtime.seeds.sent[SQL]
                await self._ask(SQL, requests.ImportFrames(names, payload.path_inside, written.names, seeds))

    async def _ask(self, language: str, request: requests.Request[_Names]) -> _Names | None:
        """Returns the reply, or None after a failure, which does not keep the cell from running."""
        answer = await self._runtime.ask(language, lambda worker: worker.request(request))
        if problem := answer.fault:
            self._runtime.report.add(Notice("left_out", f"Python and SQL could not share their tables: {problem}"))
            return None
        self._runtime.report.add(*of_kind("cell", answer.reply.notices))
        return answer.reply


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name:.100}`" for name in names[:10])
