"""What a model is told of a session as a whole, and of what a rollback has taken from it."""

import contextlib
import re

from kernelexec.backends.cell import Cell
from kernelexec.background import offload
from kernelexec.errors import KernelError, LimitError, NotFoundError, UnsupportedError, WorkspaceError
from kernelexec.kernel import requests
from kernelexec.kernel.languages import PYTHON
from kernelexec.models.presenting.overview import Entry, Sections, file_sections, overview, variable_entries
from kernelexec.session.file_calls import FileCalls
from kernelexec.session.runtime import Runtime
from kernelexec.session.scripts import Scripts

_BEGINS_WITH_WHOS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%whos[ \t]*(?:\n|$)")
_SCRIPT = re.compile(r"^[ \t]*%script[ \t]+(.*\S)", re.MULTILINE)
_MOST_SCRIPTS = 10
_WHOS_CHARS = 4000
_MOST_NAMED = 12


async def describe(runtime: Runtime, file_calls: FileCalls, max_chars: int) -> str:
    python = await runtime.query(requests.Variables(with_past=True))
    sections: Sections = {"Variables": variable_entries(python.variables, python.origins)}
    for language in sorted(runtime.languages - {PYTHON}):
        with contextlib.suppress(KernelError):  # A kernelspec's kernel may have no way to list them.
            listed = (await runtime.query(requests.Variables(), language)).variables
            sections[f"Variables in {language}"] = variable_entries(listed, [])
    if python.imports:
        sections["Imports"] = [Entry(f"{len(python.imports):,} modules", [", ".join(python.imports)])]
    try:
        files = await file_calls.list_files()
    except LimitError:
        return overview(sections | {"Files": [Entry("too many to list", ["too many to list"])]}, max_chars)
    sizes = {file.path: file.size for file in files}
    origins = await offload(runtime.journal.file_origins, sizes, await runtime.files.uploads())
    return overview(sections | file_sections(files, origins), max_chars)


async def prepare_magics(runtime: Runtime, file_calls: FileCalls, scripts: Scripts, cell: Cell) -> None:
    """Answers a cell's `%whos` and `%script` lines. Once the cell runs, its worker cannot be asked anything."""
    if cell.language.name != PYTHON or "%" not in cell.code:
        return
    with contextlib.suppress(KernelError):  # The magics have their own words for that.
        answers = {f"%script {it}": await _script(scripts, it) for it in _SCRIPT.findall(cell.code)[:_MOST_SCRIPTS]}
        if _BEGINS_WITH_WHOS.match(cell.code):
            answers["%whos"] = await describe(runtime, file_calls, _WHOS_CHARS)
        if answers:
            await runtime.query(requests.OfferAnswers(answers))


async def _script(scripts: Scripts, target: str) -> str:
    try:
        return (await scripts.for_name(target.strip("'\""))).code
    except (NotFoundError, UnsupportedError, WorkspaceError) as error:
        return f"There is no script for that. {error}"


async def undefined_names(runtime: Runtime, code: str) -> str:
    """Returns a sentence on the names that a cell which was rolled back has not left behind, if there are any."""
    with contextlib.suppress(KernelError):
        reply = await runtime.query(requests.UndefinedNames(code))
        groups = {"imports": reply.imports, "names": reply.names}
        if listed := "; ".join(f"{title} {_listed(names)}" for title, names in groups.items() if names):
            return f"Gone with the cell, and not defined: {listed}."
    return ""


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(name[:100] for name in names[:_MOST_NAMED]) + more
