"""Writes some of a session's steps as a program that needs nothing of kernelexec."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kernelexec.errors import UnsupportedError
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.languages.sql import SQL
from kernelexec.lineage import plain
from kernelexec.lineage.graph import Graph
from kernelexec.lineage.steps import FILE, FOLDER, TABLE, VARIABLE, Step, is_in_workspace, name_of

# Each is added if the code has the pattern.
_FOR_SCRIPTS = {
    r"\bos\.(?:chdir|environ|makedirs)\b": "import os",
    r"\bshutil\.copy\(": "import shutil",
    r"\bsubprocess\.(?:run|getoutput)\(": "import subprocess",
    r"\b(?:load_input|recorded_tool)\(": """\
import pickle


def load_input(path):
    with open(path, "rb") as file:
        return pickle.load(file)
""",
    r"\brecorded_tool\(": '''
def recorded_tool(path):
    """Stands in for a tool of the application's, with the answers that it gave."""
    answers = iter(load_input(path))
    return lambda *_, **__: next(answers)
''',
}
IN_NOTEBOOKS = {
    r"\bsql_db\.": "import duckdb\n\nsql_db = duckdb.connect()",
    r"(?m)^bash\(": '''\
import subprocess
import tempfile

bash_state = tempfile.NamedTemporaryFile()


def bash(code):
    """Runs code with the variables, functions and directory that the last call left."""
    save = f"{{ declare -p; declare -f; printf 'cd %q' \\"$PWD\\"; }} >{bash_state.name}"
    subprocess.run(["bash", "-c", f"source {bash_state.name} 2>/dev/null\\n{code}\\n{save}"])
''',
    r"(?<![\w.])preview\(": "\npreview = lambda *_, **__: None  # It only showed a document to the model.",
}
_IN_SCRIPTS = _FOR_SCRIPTS | IN_NOTEBOOKS
_IN_PROGRAMS = _IN_SCRIPTS | {
    r"\bevent_loop\.|\brun_async\(": "import asyncio\n\nasyncio.set_event_loop(event_loop := asyncio.new_event_loop())",
    r"\brun_async\(": """\
import ast


def run_async(code):
    event_loop.run_until_complete(eval(compile(code, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals()))
""",
    r"(?<![\w.])display\(": "display = print",
    r"\bshow_charts\(": '''\
import itertools

import matplotlib.pyplot as plt

chart_numbers = itertools.count(1)


def show_charts(*_, **__):
    """Saves and closes the open figures, where a notebook would show them."""
    for number in plt.get_fignums():
        plt.figure(number).savefig(f"chart-{next(chart_numbers)}.png", bbox_inches="tight")
    plt.close("all")


plt.show = show_charts
''',
}
# Text is compared with a string that comes after the first of these, or before the second.
_COMPARED_WITH = (
    r"(?:[=!]=|\b(?i:where|and|or)\s+[\w.\"]+\s*=|\.(?:startswith|contains|replace|removeprefix|match|eq|split)\()"
    r"\s*r?['\"]\^?"
)
_LOOKED_FOR = r"[^'\"\n]*['\"] +(?:not +)?in\b"


@dataclass(frozen=True)
class Section:
    step: Step | None
    code: str
    """This is Python for a notebook, with a comment that says where it comes from."""


@dataclass(frozen=True)
class Renderer:
    graph: Graph
    aliases: Sequence[str]
    """These are the workspace's absolute paths, which become relative."""
    copies: Mapping[tuple[int, str], str]
    """By a step's place and a name, these input files hold a value, a tool's answers or a file as it was."""

    def sections(self, indexes: Sequence[int], *, with_tools: bool = False) -> list[Section]:
        """With `with_tools`, the code calls the host's tools in place of their stand-ins."""
        steps = [self.graph.steps[index] for index in indexes]
        read = {each.key for index in indexes for each in self.graph.needs[index].values()}
        made = {name_of(each) for step in steps for each in step.binds if each.startswith(FOLDER)}
        found = []
        for index, step in zip(indexes, steps, strict=True):
            lines = [*self._folders(step, made), *self._supplies(index, with_tools)]
            if step.kind == "cell":
                results = [
                    name_of(it) for it in step.binds if re.fullmatch(r"variable:_\d*", it) and (it, index) in read
                ]
                lines = [f"# Cell {step.cell}", *lines, *self.tables_for(index), self.as_python(step, results)]
            if code := "\n".join(filter(None, lines)):
                found.append(Section(step, code))
        return found

    def as_python(self, step: Step, results: Sequence[str] = ()) -> str:
        """`results` are names such as `_`, by which later cells read its last value."""
        code = self.relative(step.code).strip("\n")
        if step.family == SQL:
            code = f"sql_db.sql({plain.literal(code)})"
        elif step.language == "bash":
            return f"bash({plain.literal(code)})"
        elif step.family != PYTHON:
            raise UnsupportedError(f"Cell {step.cell} is {step.language}, which a Python script cannot hold")
        code, failed = plain.without_magic_syntax(code), ""
        if step.ending != "ok":
            code, failed = plain.finished_part(code, step.ended_at)
        variables = {name_of(each) for each in (*step.reads, *step.binds) if each in self.graph.current}
        parts = [plain.without_magics(code, variables).rstrip()]
        if results:
            parts[0] = plain.with_last_value(parts[0], " = ".join([*results, "{}"]))
        if failed and step.ending == "stopped":
            parts.append("# The session stopped the cell here.")
        elif failed and _may_have_had_effects(step, failed):
            parts.append(plain.allowed_to_fail(plain.without_magics(failed, variables)))
        return "\n".join(filter(None, parts))

    def tables_for(self, index: int) -> list[str]:
        """Returns the lines that give a Python cell the SQL tables which it reads by name."""
        step = self.graph.steps[index]
        tables = [name_of(each) for each in step.reads if each.startswith(TABLE) and step.family == PYTHON]
        spelt = [
            next(iter(re.findall(rf"\b{name}\b", step.code, re.I)), name) for name in tables if name.isidentifier()
        ]
        return [table_as_frame(name) for name in spelt]

    def relative(self, code: str) -> str:
        """Makes the workspace's paths relative."""
        return functools.reduce(self._without_alias, self._aliases_in_use, code)

    def _without_alias(self, code: str, alias: str) -> str:
        """A path that leads to nothing which the session has used is only text."""

        def replacement(found: re.Match[str]) -> str:
            if (name := found[1]) is None:
                return "."
            return name if self._used is None or any(each.startswith(name) for each in self._used) else found[0]

        return re.sub(rf"(?<![\w/.:~-]){re.escape(alias)}(?:/(\w[\w.-]*)|(?=[/'\"\s]|$))", replacement, code)

    @functools.cached_property
    def _aliases_in_use(self) -> list[str]:
        """One that the cells only compare with other text is data, as `/home/user` is in the analysis of a log."""
        code, found = "\n".join(step.code for step in self.graph.steps), []
        for alias in sorted(self.aliases, key=len, reverse=True):
            compared = rf"{_COMPARED_WITH}{re.escape(alias)}|{re.escape(alias)}{_LOOKED_FOR}"
            rest = re.sub(compared, "", code) if alias in code else code
            if rest == code or self._without_alias(rest, alias) != rest:
                found.append(alias)
        return found

    @functools.cached_property
    def _used(self) -> set[str] | None:
        """Returns the paths and patterns that any step has used, or None if that is not known."""
        steps = self.graph.steps
        resources = {each for step in steps for each in (*step.reads, *step.writes) if each.startswith((FILE, FOLDER))}
        used = {*map(name_of, resources), *(each for step in steps for each in (*step.patterns, *step.listed))}
        return None if any(step.is_untraced for step in steps) else used

    def _folders(self, step: Step, made: set[str]) -> Iterable[str]:
        """Makes the folders that a cell which is left out has made."""
        written = (name_of(each).rpartition("/")[0] for each in step.writes if is_in_workspace(each))
        for folder in sorted(set(written) - made - {""}) if step.kind == "cell" else ():
            made.add(folder)
            yield f"os.makedirs({folder!r}, exist_ok=True)"

    def _supplies(self, index: int, with_tools: bool) -> Iterable[str]:
        step = self.graph.steps[index]
        name = name_of(step.binds[0]) if step.kind == "file" else step.code
        path = self.copies.get((index, name))
        if step.kind == "file" and path:
            yield f"shutil.copy({path!r}, {name!r})  # The file as it was before a cell changed it."
        elif step.kind == "value" and not (path and name.isidentifier() and step.family in (PYTHON, SQL)):
            yield f"# The application set {name!r} here, and its value was not kept."
        elif step.kind == "value" and step.family == SQL:
            yield f"sql_db.from_df(load_input({path!r})).create({name!r})"
        elif step.kind == "value":
            yield f"{name} = load_input({path!r})  # From the application."
        if step.env:
            yield f"# It had environment variables of its own: {', '.join(map(repr, step.env))}."
        for tool in () if with_tools else step.answers:
            path = self.copies.get((index, tool))
            yield f"{tool} = recorded_tool({path!r})" if path else f"# The answers of the tool {tool!r} were not kept."


def table_as_frame(name: str) -> str:
    return f"{name} = sql_db.table({name!r}).df()"


def setup_for(codes: Iterable[str], helpers: Mapping[str, str] = _IN_SCRIPTS) -> str:
    """Returns the imports and helpers that some rewritten cells need."""
    code = "\n".join(codes)
    found = ((text, re.search(pattern, code)) for pattern, text in helpers.items())
    return "\n".join(text for text, use in found if use and f"{text}\n" not in code[: use.start()]).strip()


def as_program(sections: Sequence[Section], *, shows_last: bool) -> str:
    """Joins sections. With no notebook around them, they have to show their own value and charts."""
    codes = [each.code for each in sections]
    if codes and shows_last:
        codes[-1] = plain.with_last_value(codes[-1], "print({})")
    for number, each in enumerate(sections):
        codes[number] = plain.without_top_level_await(codes[number])
        if each.step and each.step.has_charts:
            codes[number] += "\nshow_charts()"
    return "\n\n".join(filter(None, [setup_for(codes, _IN_PROGRAMS), *codes])) + "\n"


def header(title: str, requirements: Sequence[str], inputs: Sequence[str]) -> str:
    lines = [f"Makes {title}."]
    if inputs:
        lines.append(f"Run it in a folder that has {', '.join(map(repr, inputs))}.")
    if requirements:  # As PEP 723 has it, so that `uv run` and `pipx run` install them.
        pins = ", ".join(f'"{each}"' for each in requirements)
        lines += ["", "/// script", f"dependencies = [{pins}]", "///"]
    return "\n".join(f"# {line}" if line else "" for line in lines)


def _may_have_had_effects(step: Step, statement: str) -> bool:
    is_block = any(hasattr(each, "body") for each in plain.parse(statement) or ())
    has_others = bool(step.changes) or any(not each.startswith(VARIABLE) for each in step.binds)
    has_files = any(each.startswith(FILE) for each in step.deletes)
    return (
        is_block or has_others or has_files or step.ended_at is None or "get_ipython" in statement or ":=" in statement
    )
