"""Joins what a cell says with what it was seen to do, into the trace that the host builds lineage from.

Whatever may be a dependency is reported as one. The `statements` have only what is sure, to find stale values by.
"""

from __future__ import annotations

import ast
import contextlib
import os
import re
import types
import zlib
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from kernelexec_kernel import named_files
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library, summaries, writes
from kernelexec_kernel.workers.python.changes import Watch
from kernelexec_kernel.workers.python.compat import random_state
from kernelexec_kernel.workers.python.tracing import paths, statements
from kernelexec_kernel.workers.python.tracing.events import Events
from kernelexec_kernel.workers.python.tracing.reach import Reach
from kernelexec_kernel.workers.python.tracing.settings import SEEDING, SettingsWatch
from kernelexec_kernel.workers.python.tracing.statements import WORD, Usage

_MOST_STATEMENTS = 300
_MOST_LABELS = 300
_MOST_COMPARED = 200
_LONGEST_QUERY = 50_000
_REACH_ANY_NAME = frozenset({"globals", "locals", "vars", "exec", "eval", "__main__", "In", "Out"})
_TAKE_NAMES = frozenset({"sql", "execute", "table", "query", "eval", "evaluate"})
_AT_NAME = re.compile(r"(?<!\w)@([^\W\d]\w*)")
_IN_CODE = re.compile(r"~|(?i:\b(?:from|join)\s)")
_QUERY = re.compile(r"(?:[\s(]|--.*\n)*(?:select|with|from|create|insert|(?:un)?pivot|summarize|describe|copy)\s", re.I)
_IPYTHONS = re.compile(r"_i+\d*|_[diho]+|__+|_exit_code|__\w+__|_kernelexec\w*")
_FILLS = re.compile(r"to_(?:sql|excel)|append|write\w*|add_\w+|executemany|register|(?:create|insert|update)\s")
_BY_CHANCE = {
    "a random source that has no seed": re.compile(
        r"\b(?:urandom|uuid[14]|secrets\.|SystemRandom)|\b(?:default_rng|Random|RandomState)\(\s*(?:None\s*)?\)"
    ),
    "the clock": re.compile(
        r"""\b(?:(?:utc)?now|today|time(?:_ns)?|perf_counter|monotonic|ctime)\(\s*(?:\)|tz|\w*\.?(?:timezone|UTC))"""
        r"""|["'](?:now|today)["']|\btime\.strftime"""
    ),
}


class Tracer:
    """Traces one cell. It is made just before the cell, and like `Watch` it keeps no value alive."""

    def __init__(self, shell: Any, code: str, workspace: str) -> None:
        self.events = Events()
        self._shell, self._code, self._workspace = shell, code, workspace
        self._namespace: dict[str, Any] = shell.user_ns
        self._source, self._statements = _parse(shell, code)
        self._before: dict[str, Reach] = {}
        self._after: dict[str, Reach] = {}
        self._usages = list(map(statements.of_statement, self._statements))
        self._functions: set[types.CodeType] = set()
        self._reached = self._follow(
            _union(it.loads | it.deferred | _in_strings(it) for it in self._usages), self._before
        )
        self._labels = {name: self._labels_of(name) for name, it in self._before.items() if it.objects}
        self._is_plain = not (self._functions or any(each.has_call or each.imports for each in self._usages))
        self._start = None if self._is_plain else paths.directory()
        self._settings = SettingsWatch(self._namespace, is_plain=self._is_plain)
        self._generators = {} if self._is_plain else _generator_states()

    def report(self, watch: Watch, ended_at: int | None) -> Message:
        """Returns the trace. `ended_at` counts the statements that were finished before one raised."""
        namespace, usages = self._namespace, self._usages
        ran = usages if ended_at is None else usages[: ended_at + 1]
        finished = usages if ended_at is None else usages[:ended_at]
        rebound = set(filter(_is_traced, watch.rebound))
        defined = _union(each.stores for each in ran) & namespace.keys()
        self._follow(rebound | defined | self._reached, self._after)
        called = list(map(statements.of_function, self._functions))
        bound = (rebound | _union(each.binds for each in finished)) & namespace.keys()
        deleted = (set(filter(_is_traced, watch.gone)) | _union(each.deletes for each in finished)) - namespace.keys()
        reads = self._reads(rebound)
        shares = self._sharing(bound, watch)
        touched = self._touched(ran, called, reads, bound, shares, watch)
        if any(each.reads_any_name or not each.loads.isdisjoint(_REACH_ANY_NAME) for each in (*usages, *called)):
            reads |= set(filter(_is_traced, namespace)) - bound | deleted | set(filter(watch.existed, bound))
            touched |= {name for name in reads - bound - deleted if self._reach(name, self._after).objects}
        trace = {
            "reads": sorted(reads),
            "bound": sorted(bound),
            "changed": sorted(touched),
            "deleted": sorted(deleted),
            "shares": shares,
            "statements": self._account(ran, bound, watch),
            "ended_at": ended_at,
            **({} if self._is_plain else self._outside([*usages, *called])),
            **self._settings.report(ran, called, self.events.written, lambda: self._texts_of(self._after)),
        }
        return {key: value for key, value in trace.items() if value not in (None, [], {}) and value is not False}

    def _reach(self, name: str, known: dict[str, Reach]) -> Reach:
        if name not in known:
            known[name] = Reach(self._namespace.get(name), self._namespace)
            self._functions.update(known[name].code)
        return known[name]

    def _follow(self, names: Iterable[str], *moments: dict[str, Reach]) -> set[str]:
        """Returns the names, with those that the functions, queries and formulas behind them read."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                if name in self._namespace:
                    self._reach(name, moments[-1])
                for code in (code for each in moments if name in each for code in each[name].code):
                    usage = statements.of_function(code)
                    waiting += usage.loads | _in_strings(usage)
                for text in (text for each in moments if name in each for text in each[name].texts):
                    waiting += _in_held_text(text)
        return found

    def _reads(self, rebound: set[str]) -> set[str]:
        """Returns the names whose earlier values the cell may have used, or would have if they had existed."""
        reads: set[str] = set()
        made: set[str] = set()
        stores = [name for each in self._usages for name in each.stores]
        for usage in self._usages:
            named = (usage.loads | usage.deferred | _in_strings(usage)) - made
            reads |= self._follow(named, self._before, self._after) - made
            # A name that only this statement binds, and that has a new value, was bound on the path that was taken.
            made |= usage.binds | {name for name in usage.stores & rebound if stores.count(name) == 1}
        return reads

    def _sharing(self, bound: set[str], watch: Watch) -> list[tuple[str, str, bool]]:
        """Returns the pairs of names that share something mutable, each with whether the second is as it was read."""
        active = [name for name in self._after if self._after[name].objects and not _is_result(name)]
        written = [name for name in active if name in bound or name in watch.modified or self._after[name].is_opaque]
        if len(written) > _MOST_COMPARED:  # To call all of them one group is safe, and quick.
            return [(written[0], name, False) for name in active] + [(written[0], it, True) for it in self._before]
        pairs = []
        for name in written:
            own = self._after[name]
            pairs += [(name, it, False) for it in active if it != name and own.shares_with(self._after[it])]
            pairs += [(name, it, True) for it in self._before if it in bound and own.shares_with(self._before[it])]
            gone = (it for it in self._before if it not in self._namespace)
            pairs += [(name, it, True) for it in gone if own.shares_with(self._before[it])]
            pairs += [(name, it, False) for it in watch.names_of(own.objects) if it not in active and _is_traced(it)]
        return [each for each in pairs if each[2] or not _is_result(each[1])]

    def _touched(
        self,
        ran: list[Usage],
        called: list[Usage],
        reads: set[str],
        bound: set[str],
        shares: list[tuple[str, str, bool]],
        watch: Watch,
    ) -> set[str]:
        """Returns the names whose values the cell may have changed, or bound anew to the same object."""
        mutable = {name for name in reads if name in self._before and self._before[name].objects}
        written = set(watch.modified) | {name for name in mutable if self._before[name].is_opaque}
        if mutable:
            written |= self._writes(self._statements[: len(ran)]) | _union(each.in_place for each in ran)
        through = {other for name, other, _ in shares if name in written and name in bound}
        # Such a value may have been changed under a name that now means another.
        lost = {name for name in mutable & (bound | watch.gone) & written if name in self._before}
        through |= {it for name in lost for it in mutable if self._before[name].shares_with(self._before[it])}
        stored = _union(each.stores for each in (*ran, *called)) & self._namespace.keys()
        return (((written | through) & (mutable | set(watch.modified))) | stored) - bound | lost

    def _writes(self, body: list[ast.stmt]) -> set[str]:
        return writes.Writes(self._namespace, self._functions).of(body)[1]

    def _account(self, ran: list[Usage], bound: set[str], watch: Watch) -> list[Message]:
        """Says for each statement which values it surely used, and which it made from them."""
        account, lines = [], self._source.encode(errors="replace").splitlines()
        modified = set(watch.modified)
        opened = self._local([*self.events.read, *paths.among(self.events.named)])
        named = {path for usage in ran for path in paths.among(usage.strings)}
        unnamed = [path for path in opened if not any(path.endswith(each) for each in named)]
        for statement, usage in zip(self._statements[:_MOST_STATEMENTS], ran):
            at_names = {name for text in usage.strings if "@" in text for name in _AT_NAME.findall(text)}
            in_sql = _in_strings(usage) if usage.attributes & _TAKE_NAMES else set()
            used = self._follow(usage.loads | at_names | in_sql, self._before, self._after)
            into = modified & (self._writes([statement]) | usage.in_place) if modified else set()
            if modified and usage.has_call and not any(name in each.labels for each in ran for name in modified):
                into |= modified & used
            into |= (usage.labels.keys() & self._namespace.keys()) - usage.stores
            into |= self._filled(statement, usage, watch)
            targets = {name: self._changed_labels(name, usage) for name in (usage.stores & bound) | into}
            mentioned = usage.attributes.union(usage.strings, *map(WORD.findall, usage.strings[:_MOST_LABELS]))
            texts = [*usage.strings, *self._texts_of(usage.loads, direct=True)] if usage.has_call else []
            is_path = any(issubclass(type(self._namespace.get(name)), PurePath) for name in targets)
            account.append(
                {
                    "recipe": _recipe(statement, lines),
                    "sources": {name: self._used_labels(name, mentioned, targets) for name in used if _is_traced(name)},
                    "targets": targets,
                    "binds": sorted(usage.stores & bound - usage.labels.keys()),
                    "files": [] if is_path else self._local(paths.among(texts)) + (unnamed if usage.has_call else []),
                    "kind": self._kind(statement, usage),
                }
            )
        return account

    def _filled(self, statement: ast.stmt, usage: Usage, watch: Watch) -> set[str]:
        """Returns the documents and databases that a statement's wording says it adds to, since that does not show."""
        words = [
            *usage.attributes,
            *(text.lstrip()[:7].lower() for text in usage.strings if "execute" in usage.attributes),
        ]
        if not (isinstance(statement, (ast.Expr, ast.For)) and any(map(_FILLS.fullmatch, words))):
            return set()
        opaque = {
            name: it for name in usage.loads if (it := self._after.get(name)) and it.is_opaque and not it.is_partial
        }
        return {*opaque, *(name for it in opaque.values() for name in watch.names_of(it.objects) if _is_traced(name))}

    def _kind(self, statement: ast.stmt, usage: Usage) -> str:
        if any(self._reach(name, self._after).objects for name in usage.stores if name in self._namespace):
            return "other"
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            return "import"
        if self._settings.changed_by(usage):
            return "setting"
        is_literal = isinstance(statement, ast.Assign) and not (usage.loads or usage.has_call)
        return "constant" if is_literal else "other"

    def _labels_of(self, name: str) -> list[str] | None:
        """Returns a table's columns or a dict's keys."""
        value = self._namespace.get(name)
        if type(value) is dict:
            return list(value) if len(value) <= _MOST_LABELS and all(type(it) is str for it in value) else None
        extent = summaries.extent(value)
        return extent.columns if extent and extent.columns and len(extent.columns) <= _MOST_LABELS else None

    def _changed_labels(self, name: str, usage: Usage) -> list[str] | None:
        """Returns the columns or keys of a variable that a statement has given values, or None if any may have."""
        now = self._labels_of(name) if name in usage.labels or name in self._labels else None
        if now is not None and name in usage.labels:
            old = self._labels.get(name, now) or ()
            return [("=" if label in old else "+") + label for label in sorted(usage.labels[name])]
        before = self._labels.get(name)
        if now is None or before is None or name in usage.stores:
            return None
        return [f"+{label}" for label in sorted(set(now) - set(before))] or None

    def _used_labels(self, name: str, mentioned: set[str], targets: Iterable[str]) -> list[str] | None:
        if name not in self._after or not self._after[name].objects:
            return None
        labels = {*(self._labels.get(name) or ()), *(self._labels_of(name) or ())}
        if not labels & mentioned:
            return None
        carried = (self._labels_of(each) or () for each in targets if each != name)
        return sorted(labels & mentioned.union(*carried))

    def _texts_of(self, names: Iterable[str], *, direct: bool = False) -> list[str]:
        """Returns the strings that variables hold. With `direct`, only of those that are a string or a path."""
        found = (known[name] for name in names for known in (self._before, self._after) if name in known)
        return [text for each in found if not (direct and each.objects) for text in each.texts]

    def _local(self, found: Iterable[str]) -> list[str]:
        return paths.local(found, self._start, self._workspace) if self._start else []

    def _outside(self, usages: list[Usage]) -> Message:
        """Returns what the cell has used apart from variables."""
        events, strings = self.events, [text for each in usages for text in each.strings]
        read = events.read | events.written
        # What Python has opened is known better than by its name.
        seen = {text for text in strings if strings.count(text) == 1 and os.path.abspath(text) in read} if read else ()
        held = self._texts_of(self._after)
        if events.replaced and not any(each.has_unnamed_file for each in usages):
            held = [text for text in held if os.path.abspath(text) not in events.replaced]
        texts = [*(it for it in strings if it not in seen), *held, *events.named]
        modules = (f"{name.replace('.', '/')}.py" for each in usages for name in each.imports)
        own = [path for path in modules if os.path.exists(path)]
        states = _generator_states()
        is_seeding = any(each.attributes & SEEDING or each.loads & SEEDING for each in usages)
        drawn = {name: it for name, it in states.items() if is_seeding or self._generators.get(name, it) != it}
        code = self._with_functions()
        chance = [cause for cause, pattern in _BY_CHANCE.items() if pattern.search(code)]
        if any(is_unseeded and self._generators.get(name) != states[name] for name, (is_unseeded, _) in drawn.items()):
            chance.insert(0, "random numbers with no seed")
        return {
            "opened": self._local(events.read),
            "written": self._local(events.written),
            "replaced": self._local([*events.replaced, *(text for each in usages for text in each.outputs)]),
            "named": self._local([*paths.among([*texts, *(it for each in usages for it in each.patterns)]), *own]),
            "listed": self._local(events.listed),
            "patterns": self._local(events.patterns),
            "may_open_any": events.may_open_any or (not events.read and any(it.has_unnamed_file for it in usages)),
            "generators": [name for name, (is_unseeded, _) in drawn.items() if not is_unseeded],
            "chance": chance,
            "has_connected": events.has_connected,
            "names_a_host": events.names_a_host or any(map(named_files.names_a_host, texts)),
        }

    def _with_functions(self) -> str:
        """Returns the cell's code, with a call of each name that its functions use."""
        names = {name for code in self._functions for name in statements.of_function(code).attributes}
        return "\n".join([self._code, *(f"{name}()" for name in names - {"time", "default_rng", "Random"})])


def _parse(shell: Any, code: str) -> tuple[str, list[ast.stmt]]:
    if not shell.is_automagic(code) and (body := writes.parse(code)):
        return code, body
    with contextlib.suppress(Exception):  # The cell will say what is wrong with it.
        return (source := shell.transform_cell(code)), writes.parse(source)
    return code, []


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set().union(*sets)


def _is_traced(name: object) -> bool:
    return type(name) is str and len(name) <= 200 and not (name[:1] == "_" and _IPYTHONS.fullmatch(name))


def _is_result(name: str) -> bool:
    return name == "_" or (name[:1] == "_" and name[1:].isdigit())


def _in_strings(usage: Usage) -> set[str]:
    """Returns the words that a library may look up as variables, as in a query, a formula or SQL."""
    if not (usage.strings or usage.patterns):
        return set()
    is_code = bool(usage.attributes & _TAKE_NAMES)
    texts = (text for text in (*usage.strings, *usage.patterns) if is_code or _IN_CODE.search(text))
    return set(WORD.findall(" ".join(texts))).union(_AT_NAME.findall(" ".join(usage.strings)))


def _in_held_text(text: str) -> list[str]:
    """Returns the same for a string that a variable holds, which is far more often data than code."""
    if len(text) > _LONGEST_QUERY:
        return []
    return WORD.findall(text) if "~" in text or _QUERY.match(text) else _AT_NAME.findall(text) if "@" in text else []


def _recipe(statement: ast.stmt, lines: list[bytes]) -> int:
    own = lines[statement.lineno - 1 : statement.end_lineno] or [b""]
    own[-1] = own[-1][: statement.end_col_offset]
    own[0] = own[0][statement.col_offset :]
    return zlib.crc32(b"\n".join(own))


def _generator_states() -> dict[str, tuple[bool, object]]:
    """Returns whether each global generator is unseeded, and something that changes as numbers are drawn from it."""
    found = library.in_use(random_state.generators())
    return {module.__name__: (each.is_unseeded(module), each.state(module)) for module, each in found}
