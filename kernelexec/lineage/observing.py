"""Turns what is known of a cell that has just run into what it read and wrote. The kernel's trace is not trusted."""

import fnmatch
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.languages.sql import SQL
from kernelexec.kernel.traces import Statement, Trace
from kernelexec.lineage.graph import Graph
from kernelexec.lineage.steps import (
    FILE,
    FOLDER,
    GENERATOR,
    LANGUAGE,
    SETTINGS,
    TABLE,
    VARIABLE,
    Derivation,
    Labels,
    Resource,
    is_temporary,
    name_of,
)
from kernelexec.models import FileChange
from kernelexec.workspace.names import escape, unescape
from kernelexec.workspace.scan import Scan
from kernelexec.workspace.tracker import MAX_REPORTED_FILES
from kernelexec_kernel import named_files

MOST_FILES = 1000
"""A cell that may have opened any file is taken to have read this many, beside those that cells have written."""

_MOST_PATTERNS = 20
_MOST_SEARCHES = 200
_IS_PATTERN = re.compile(r"(?=.*[*?])(?=(?:.*[^\W_]){2})[^\n]{1,200}")
_WORD = re.compile(r"[^\W\d]\w*")
_SQL_QUERY = re.compile(r"\s*\(*\s*(?:select|from|with|values|describe|summarize|show|explain|pivot|unpivot|$)", re.I)
_SQL_WRITES = re.compile(r"\b(?:insert|update|delete|merge|setseed|nextval|random)\b", re.I)
_SQL_TARGET = re.compile(
    r"\b(?:(create)(?:\s+or\s+replace)?(?:\s+temp\w*)?\s+(?:table|view)(?:\s+if\s+not\s+exists)?|insert(?:\s+or\s+\w+)?"
    r"\s+into|update|delete\s+from|alter\s+table|(drop)\s+(?:table|view)(?:\s+if\s+exists)?)\s+\"?(\w+)",
    re.I,
)
_SQL_COMMENT = re.compile(r"^\s*--.*", re.MULTILINE)
_BY_CHANCE = re.compile(
    r"\b(?:random|uuid|now|today|current_(?:date|time\w*)|Date\.now|Sys\.time)\b|\$RANDOM|\bdate\b \+"
)


@dataclass(frozen=True)
class Workspace:
    """The files around one cell."""

    before: Scan
    after: Scan
    changes: list[FileChange]
    usual_path: Callable[[str], str]
    """A folder can have several paths. This returns the one by which lineage knows a file in it."""

    @property
    def is_incomplete(self) -> bool:
        """Tells whether the cell may have changed more files than are listed."""
        return len(self.changes) >= MAX_REPORTED_FILES

    def had(self, path: str) -> bool:
        return path in self.before.files or unescape(path) in self.before.files

    def has(self, path: str) -> bool:
        return path in self.after.files or unescape(path) in self.after.files

    def matching(self, texts: Collection[str]) -> set[str]:
        """Returns the files that some paths and patterns stand for."""
        return {*filter(self.had, texts), *found_by(_patterns(texts), (), self.before.files)}

    def below(self, texts: Iterable[str]) -> set[str]:
        """Returns the files in those of some texts that name folders."""
        folders = tuple(f"{text}/" for text in texts if text in self.before.directories)
        return {escape(path) for path in self.before.files if path.startswith(folders)} if folders else set()


def found_by(patterns: Iterable[str], listed: Collection[str], files: Collection[str]) -> set[str]:
    """Returns those of a scan's files that some patterns may match, or that are in some folders."""
    found = {path for each in patterns for path in fnmatch.filter(files, each.replace("**/", "*"))}
    if folders := set(listed):
        found.update(path for path in files if (path.rpartition("/")[0] or ".") in folders)
    return set(map(escape, found))


def observe(language: str, code: str, trace: Trace, files: Workspace, graph: Graph, has_charts: bool) -> dict[str, Any]:
    """Returns the fields of a cell's step that say what it read and wrote."""
    uses, trace = _Uses(files, graph), trace.with_paths(files.usual_path)
    if language == PYTHON:
        uses.add_python(trace, has_charts)
    elif language == SQL:
        uses.add_sql(code)
    else:
        uses.changes.add(LANGUAGE + language)
    uses.add_files(trace, code)
    sets = {name: sorted(getattr(uses, name)) for name in ("reads", "binds", "changes", "deletes")}
    return sets | {name: getattr(uses, name) for name in ("shares", "derivations", "patterns", "listed")}


def trace_of(language: str, code: str) -> Trace:
    """Returns what the text of a cell in another language than Python says about files."""
    if language == "bash":
        named, may_open_any = named_files.in_command(code), named_files.may_open_any(code)
    else:
        named, may_open_any = list(named_files.in_text(code)), language != SQL
    return Trace(
        named=tuple(each.removeprefix("./") for each in named[:MOST_FILES] if len(each) <= 4096),
        may_open_any=may_open_any,
        names_a_host=named_files.names_a_host(code),
        chance=("random numbers or the clock",) if _BY_CHANCE.search(code) else (),
    )


def views_in(graph: Graph, words: set[str]) -> str:
    """Returns the code that made any views among some names, since a view reads its sources when it is read."""
    code, waiting, seen = "", set(words), set[str]()
    while waiting:
        seen.add(name := waiting.pop())
        version = graph.find(TABLE + name.lower())
        if version and re.search(r"\bview\b", made_by := graph.steps[version.binding.start].code, re.I):
            code += f"\n{made_by}"
            waiting |= set(_WORD.findall(made_by)) - seen
    return code


class _Uses:
    def __init__(self, files: Workspace, graph: Graph) -> None:
        self.reads, self.binds, self.changes, self.deletes = (set[Resource]() for _ in range(4))
        self.shares: list[tuple[Resource, Resource, bool]] = []
        self.derivations: list[Derivation] = []
        self.patterns: list[str] = []
        self.listed: list[str] = []
        self._files, self._graph = files, graph

    def add_python(self, trace: Trace, has_charts: bool) -> None:
        self.reads |= {*map(self._meant_by, trace.reads), f"{SETTINGS}libraries", f"{SETTINGS}display"}
        self.binds |= {VARIABLE + name for name in trace.bound}
        self.changes |= {VARIABLE + name for name in trace.changed}
        self.deletes |= {VARIABLE + name for name in trace.deleted}
        self.changes |= {*(GENERATOR + name for name in trace.generators), *(SETTINGS + it for it in trace.settings)}
        self.shares = [(VARIABLE + one, VARIABLE + other, is_earlier) for one, other, is_earlier in trace.shares]
        self.derivations = [self._derivation(each, trace) for each in trace.statements]
        if has_charts:
            self.reads.add(f"{SETTINGS}charts")
        if tables := {name_of(each) for each in self.reads if each.startswith(TABLE)}:
            self.reads |= {LANGUAGE + SQL, *self._sql_sources(views_in(self._graph, tables))}

    def add_sql(self, code: str) -> None:
        self.reads |= {LANGUAGE + SQL, *self._sql_sources(code)}
        for text in _SQL_COMMENT.sub("", code).split(";"):
            if not _SQL_QUERY.match(text) or _SQL_WRITES.search(text):
                self.changes.add(LANGUAGE + SQL)
            made = {target for each in self.derivations for target in each.targets}
            sources = self._sql_sources(text) | made & {TABLE + word for word in _WORD.findall(text.lower())}
            fields: dict[str, Any] = {"recipe": zlib.crc32(text.strip().encode()), "sources": dict.fromkeys(sources)}
            if found := _SQL_TARGET.search(text):
                table = TABLE + found[3].lower()
                (self.binds if found[1] else self.deletes if found[2] else self.changes).add(table)
                if found[1]:
                    self.deletes.discard(table)
                    fields["sources"] = dict.fromkeys(sources - {table})
                fields |= {"targets": {table: None}, "binds": [table] if found[1] else []}
            self.derivations.append(Derivation(**fields))

    def add_files(self, trace: Trace, code: str) -> None:
        files, graph = self._files, self._graph
        read = {path for path in trace.opened if path.startswith("/") or files.had(path)}
        read |= {*filter(files.had, trace.named), *files.below(trace.named)}
        # During a rerun, a file that the cell has looked for may have yet to be made again.
        read |= {path for path in (*trace.opened, *trace.named) if graph.find(FILE + path)}
        patterns = {each for each in (*_patterns(trace.named), *trace.patterns) if not each.startswith("/")}
        self.patterns = sorted(patterns) if len(patterns) <= _MOST_SEARCHES else ["*"]
        self.listed = [each for each in trace.listed if not each.startswith("/")]
        read |= found_by(self.patterns, self.listed, files.before.files)
        # These have come and gone within the cell.
        read |= {path for path in trace.written if not (path.startswith("/") or files.had(path) or files.has(path))}
        if trace.may_open_any:
            read |= {name_of(each) for each in graph.current if each.startswith(FILE)}
            read |= set(map(escape, list(files.before.files)[:MOST_FILES]))
        # No scan shows what native code does to a file outside the workspace.
        outside = {path for path in (*trace.named, *trace.written, *trace.replaced) if path.startswith("/")}
        for path in outside:
            self.reads.add(FILE + path)
            if path in trace.written or path in trace.replaced or is_temporary(FILE + path):
                self.changes.add(FILE + path)
        self.reads |= {FILE + path for path in read}
        for each in files.changes:
            is_new = each.change == "created" or (each.path in trace.replaced and each.path not in read)
            (self.deletes if each.change == "deleted" else self.binds if is_new else self.changes).add(FILE + each.path)
            if each.change == "deleted":
                self.reads.add(FILE + each.path)
        self.binds |= {FOLDER + escape(it) for it in files.after.directories.keys() - files.before.directories.keys()}
        if written := [FILE + each.path for each in files.changes if each.change != "deleted"]:
            self._derive_files(written, files.matching(trace.named), code)

    def _derive_files(self, written: list[Resource], named: set[str], code: str) -> None:
        """A file is taken to be made from all that its cell has used."""
        sources: dict[Resource, Labels] = {} if self.derivations else dict.fromkeys(FILE + each for each in named)
        for each in self.derivations:
            for name, labels in each.sources.items():
                known = sources.get(name, [])
                sources[name] = None if labels is None or known is None else sorted({*known, *labels})
        self.derivations.append(
            Derivation(
                recipe=zlib.crc32(code.encode(errors="replace")),
                sources={name: labels for name, labels in sources.items() if name not in written},
                targets=dict.fromkeys(written),
                binds=[each for each in written if each in self.binds],
            )
        )

    def _derivation(self, statement: Statement, trace: Trace) -> Derivation:
        files = self._files.matching(statement.files)
        files |= {path for path in statement.files if path.startswith("/") or self._is_new(path)}
        files -= set(trace.replaced).difference(trace.named, trace.opened)
        sources = {self._meant_by(name): labels for name, labels in statement.sources.items()}
        return Derivation.model_construct(
            recipe=statement.recipe,
            kind=statement.kind,
            sources=sources | dict.fromkeys(FILE + path for path in files),
            targets={VARIABLE + name: labels for name, labels in statement.targets.items()},
            binds=[VARIABLE + name for name in statement.binds],
        )

    def _is_new(self, path: str) -> bool:
        return any(each.path == path for each in self._files.changes) and not self._files.had(path)

    def _meant_by(self, name: str) -> Resource:
        """A name means the newer of Python's variable and SQL's table."""
        table, variable = self._graph.find(TABLE + name.lower()), self._graph.find(VARIABLE + name)
        return table.resource if table and (not variable or variable.index < table.index) else VARIABLE + name

    def _sql_sources(self, code: str) -> set[Resource]:
        code += views_in(self._graph, set(_WORD.findall(code)))
        named = {self._meant_by(word) for word in _WORD.findall(code)}
        texts = list(map(self._files.usual_path, named_files.in_text(code)))
        files = self._files.matching(texts) | self._files.below(texts)
        return {*filter(self._graph.find, named), *(FILE + path for path in files)}


def _patterns(texts: Iterable[str]) -> list[str]:
    return [text for text in texts if ("*" in text or "?" in text) and _IS_PATTERN.fullmatch(text)][:_MOST_PATTERNS]
