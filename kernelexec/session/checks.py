"""Runs code beside a session and leaves no trace: on a copy of it, or a result's script in a clean sandbox."""

import contextlib
import difflib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import BinaryIO

from kernelexec.backends.cell import Cell
from kernelexec.backends.report import Report
from kernelexec.background import offload
from kernelexec.errors import RerunError, UnsupportedError
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.lineage import rendering
from kernelexec.lineage.steps import FILE, Step, name_of
from kernelexec.models import ExecutionResult, Verification
from kernelexec.session.factory import SessionFactory
from kernelexec.session.forks import ForkSource, make_forks
from kernelexec.session.reruns import require_repeatable
from kernelexec.session.scripts import Slice
from kernelexec.session.session import LocalSession
from kernelexec.state.contents import copy_file

RunCell = Callable[[LocalSession, Cell], Awaitable[ExecutionResult]]

_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}\b")
# statsmodels prints when a summary was made.
_PRINTED_AT = re.compile(r"\b(Date|Time):\s+(?:\w{3}, \d\d \w{3} \d{4}|\d\d:\d\d:\d\d|[\d-]{10} \d\d:\d\d)")
_MOST_CAUSES = 5


async def peek(factory: SessionFactory, session: LocalSession, cell: Cell, run: RunCell) -> ExecutionResult:
    await session.runtime.prepare(PYTHON)
    can_branch = session.settings.provisioner.can_branch
    async with (
        ForkSource.of(session, None, can_branch=can_branch, is_temporary=True) as source,
        _temporary(factory, session, replace(source, report=Report())) as copy,
    ):
        return await run(copy, cell)


async def verify(
    factory: SessionFactory, session: LocalSession, found: Slice, repeat_effects: bool, run: RunCell
) -> Verification:
    if session.settings.provisioner.python_worker != "python":
        raise UnsupportedError("verify() needs the built-in Python kernel, so leave out kernel=")
    steps = [found.renderer.graph.steps[index] for index in found.indexes]
    require_repeatable(steps, f"verify {found.title}", repeat_effects)
    async with ForkSource.clean(session) as source, _temporary(factory, session, source) as clean:
        for path in found.inputs:
            if not path.startswith("/"):
                with session.files.folder.open_read(path) as file, clean.files.folder.create(path) as copy:
                    await offload(copy_file, file.fileno(), copy.fileno())
        differences = await _run_script(session, clean, found, steps, run) or await _compare(
            session, clean, found, steps
        )
    if not differences:
        return Verification(matches=True, differences=[])
    return Verification(matches=False, differences=[*differences, *await _causes(session, steps)])


@contextlib.asynccontextmanager
async def _temporary(factory: SessionFactory, session: LocalSession, source: ForkSource) -> AsyncIterator[LocalSession]:
    """Yields a session that no pool knows of, which works in this one's turn and under its id."""
    link = session.runtime.link.for_guest()
    [guest] = (await make_forks(factory, replace(source, is_temporary=True), [link], reseed=False)).values()
    session.guest = guest
    try:
        yield guest
    finally:
        session.guest = None
        await guest.cells.settled()
        await guest.runtime.stop(keep_files=False)  # Or it would run the session's exit handlers.
        await guest.close(delete=True)


async def _run_script(
    session: LocalSession, clean: LocalSession, found: Slice, steps: list[Step], run: RunCell
) -> list[str]:
    """Runs the script section by section. Returns why it could not be finished, if it could not."""
    sections = await offload(found.sections, with_tools=True)
    parts: list[tuple[Step | None, str, str]] = [(None, PYTHON, rendering.setup_for(each.code for each in sections))]
    # What another language has printed is comparable only if that language prints it again.
    is_native = found.resource is None and steps[-1].family != PYTHON
    for step, code in ((each.step, each.code) for each in sections):
        if is_native and step and step.kind == "cell" and step.family != PYTHON:
            parts.append((step, step.language, step.code))
        else:
            parts.append((step, PYTHON, re.sub(r"(?m)^\w+ = sql_db\.table.*$", "", code) if is_native else code))
    for step, language, code in parts:
        if session.is_stopping:
            raise RerunError("The check was interrupted.")
        timeout = max((step and step.timeout) or 0, session.settings.timeout())
        result = await run(clean, Cell.check(code, clean.runtime.language(language), timeout=timeout))
        if result.status == "interrupted":
            raise RerunError("The check was interrupted.")
        if result.status != "ok" and not (step and step.ending != "ok" and language != PYTHON):
            problem = f"{result.error.name}: {result.error.value}" if result.error else result.errors
            return [f"The script failed{f' in cell {step.cell}' if step else ''}. {problem[:1000]}"]
    return []


async def _compare(session: LocalSession, clean: LocalSession, found: Slice, steps: list[Step]) -> list[str]:
    """Has the clean sandbox compare, since neither a value nor a document is safe for the host to open."""
    if found.resource is None:
        shown = await offload(session.journal.shown_by, steps[-1].cell)
        return _output_differences(shown, await offload(clean.journal.shown_by, clean.runtime.history.execution_count))
    name, worker = name_of(found.resource), await clean.runtime.prepare(PYTHON)

    def hand_over(file: BinaryIO) -> None:
        with file, payload.create() as copy:
            copy_file(file.fileno(), copy.fileno())

    async with transfer.payload(worker.kernel) as payload:
        request: requests.CompareFile | requests.CompareVariable
        if found.resource.startswith(FILE):
            await offload(hand_over, session.files.folder.open_read(name))
            request = requests.CompareFile(name, payload.path_inside)
        else:
            await session.cells.frames.lend_for_table(PYTHON, name)
            async with transfer.payload((await session.runtime.prepare(PYTHON)).kernel) as value:
                asked = requests.GetVariable(name, value.path_inside, allow_pickle=True)
                answer = await session.runtime.ask(PYTHON, lambda worker: worker.request(asked))
                if problem := answer.fault or (answer.reply.missing and "the session no longer has it"):
                    return [f"`{name}` cannot be compared: {problem}"]
                await offload(hand_over, value.open())
            request = requests.CompareVariable(name, payload.path_inside)
        compared = await worker.request(request)
    return [f"`{name}` cannot be compared: {compared.fault}"] if compared.fault else compared.reply.differences[:20]


def _output_differences(old: tuple[str, list[str]], new: tuple[str, list[str]]) -> list[str]:
    found = []
    texts = [_PRINTED_AT.sub(r"\1", _ADDRESS.sub("0x", text)).strip().splitlines() for text, _ in (old, new)]
    if texts[0] != texts[1]:
        lines = (
            line
            for line in difflib.unified_diff(texts[0], texts[1], n=0, lineterm="")
            if line[:2] not in ("--", "++", "@@")
        )
        changed = list(lines)
        old_line, new_line = (next((it[1:] for it in changed if it[:1] == sign), "") for sign in "-+")
        found.append(f"The output has {old_line!r:.200} in the session, and {new_line!r:.200} from the script.")
    if len(old[1]) != len(new[1]):
        found.append(f"The cell showed {len(old[1])} picture(s) in the session, and {len(new[1])} from the script.")
    else:
        unlike = (number for number, (one, other) in enumerate(zip(old[1], new[1], strict=True), 1) if one != other)
        found += [f"Picture {number} looks different in the session than from the script." for number in unlike]
    return found


async def _causes(session: LocalSession, steps: list[Step]) -> list[str]:
    graph, cells = (await session.runtime.lineage()).graph, {step.cell for step in steps if step.kind == "cell"}
    latest = {step.binds[0]: step.stamps for step in graph.steps if step.kind == "file"}
    read = (it for index, step in enumerate(graph.steps) if step.cell in cells for it in graph.needs[index].values())
    replaced = {
        it.resource for it in read if graph.is_from_outside(it) and graph.steps[it.index].stamps != latest[it.resource]
    }
    causes = [
        f"{name_of(it)!r} was replaced after it was read. rerun() brings the session up to date."
        for it in sorted(replaced)
    ]
    for step in steps:
        causes += [f"cell {step.cell} uses {each}." for each in step.chance]
        causes += [f"cell {step.cell} {each}, and may have had another answer." for each in step.effects]
    return [f"Likely cause: {each}" for each in causes[:_MOST_CAUSES]]
