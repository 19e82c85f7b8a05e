"""Which steps a rerun has to run, so that the session ends as if its history had run from the start.

The history is gone through in order. A step that can be affected runs, and so does one whose result another needs and
which has been changed since. At any other step, what it made is put back as it is now.
"""

import ast
import contextlib
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass

from kernelexec.kernel.languages import PYTHON
from kernelexec.lineage.graph import Graph, Version
from kernelexec.lineage.steps import (
    FOLDER,
    LANGUAGE,
    SETTINGS,
    TABLE,
    VARIABLE,
    Resource,
    Step,
    is_in_workspace,
)

_DISPLAY = f"{SETTINGS}display"
_LASTING = SETTINGS, FOLDER
"""A later step adds to these, and takes nothing away that an earlier one would miss."""


@dataclass(frozen=True)
class Plan:
    run: set[int]
    put_back: dict[int, list[Resource]]
    """After the step at each place, these are put back."""
    resets: set[str]
    """These languages start afresh."""
    needed: set[Resource]
    """The steps that run use these."""

    def follows(self, earlier: "Plan", index: int) -> bool:
        """Tells whether a rerun that has followed an earlier plan, and has just run a step, can go on with this one."""
        has_run_all = all(each in earlier.run for each in self.run if each <= index)
        is_alike = all(self.put_back.get(each) == earlier.put_back.get(each) for each in range(index))
        return has_run_all and is_alike and self.resets <= earlier.resets


class Planner:
    """Plans from what the steps did last time, and again whenever one turns out to do something else."""

    def __init__(self, graph: Graph, affected: set[int], edits: dict[int, str]) -> None:
        self.original = graph
        self.steps = [_edited(it, edits[index]) if index in edits else it for index, it in enumerate(graph.steps)]
        self.edited = [self.steps[index] for index in sorted(edits)]
        self._affected = affected | edits.keys()
        self._run: set[int] = set()
        self._is_fresh = not self.original.is_traced
        self._at_hand = {each.key for each in self.original.current.values()}

    def revise(self, index: int, step: Step) -> bool:
        """Takes in what a step has done now. Returns whether that calls for a new plan."""
        earlier, self.steps[index] = self.steps[index], step
        if _shape(earlier) == _shape(step) or self._is_fresh:
            return False
        if index not in self._affected and (earlier.writes, earlier.shares) != (step.writes, step.shares):
            self._affected.add(index)
        return True

    def plan(self) -> Plan:
        graph = Graph(self.steps)
        while True:
            search = _Search(graph, self._at_hand, self._outdated(graph))
            search.run_all(self._affected | self._run)
            self._run = search.run
            # A step that runs only for its result may give another, and then all that used the first must follow.
            unsure = {index for index in self._run if self.steps[index].chance or self.steps[index].effects}
            if unsure <= self._affected:
                break
            self._affected |= unsure
        self._is_fresh = self._is_fresh or not graph.is_traced or self._needs_other_settings(graph)
        if self._is_fresh:
            every = {index for index, step in enumerate(self.steps) if step.kind != "file"}
            return Plan(every, {}, {PYTHON, *(self.steps[index].family for index in every)}, set(graph.current))
        put_back = defaultdict(list)
        for version in (each for made in graph.made for each in made):
            if _can_be_put_back(version.resource) and search.is_usable(version) and not graph.is_from_outside(version):
                put_back[version.index].append(version.resource)
        written = {each for index in self._run for each in self.steps[index].writes | self.original.steps[index].writes}
        needed = written.union(*(self.steps[index].reads for index in self._run))
        resets = {each.removeprefix(LANGUAGE) for each in written if each.startswith(LANGUAGE)}
        return Plan(self._run, {index: sorted(each) for index, each in put_back.items()}, resets, needed)

    def _outdated(self, graph: Graph) -> set[Version]:
        """Follows the changes forward. Returns the versions that may differ from last time."""
        outdated: set[Version] = set()
        for index, step in enumerate(graph.steps):
            needs, earlier = graph.needs[index], self.original.needs[index]
            has_other_source = any(it.index != getattr(needs.get(name), "index", None) for name, it in earlier.items())
            if has_other_source or not outdated.isdisjoint(needs.values()):
                self._affected.add(index)
            if index in self._affected:
                same = step.constants().items() & self.original.steps[index].constants().items()
                unchanged = {resource for resource, _ in same}
                outdated.update(
                    each
                    for each in graph.made[index]
                    if (each.resource not in unchanged and not each.resource.startswith(FOLDER))
                    or each.previous in outdated
                )
            else:
                outdated.update(each for each in graph.made[index] if each.previous in outdated)
        return outdated

    def _needs_other_settings(self, graph: Graph) -> bool:
        """A library's settings cannot be taken back, other than by a fresh process."""
        for index in self._run:
            step, earlier = graph.steps[index], self.original.steps[index]
            for resource in (each for each in earlier.changes if each.startswith(SETTINGS)):
                if step.constants().get(resource, ()) != earlier.constants().get(resource):
                    return True
            for resource in (each for each in step.reads if each.startswith(SETTINGS) and each != _DISPLAY):
                if (last := self.original.current.get(resource)) and last.index > index:
                    return True
        return False


class _Search:
    """Finds all the steps that have to run if some do."""

    def __init__(self, graph: Graph, at_hand: set[tuple[Resource, int]], outdated: set[Version]) -> None:
        self.run: set[int] = set()
        self._graph, self._at_hand, self._outdated = graph, at_hand, outdated
        self._remade: set[Version] = set()
        self._steps: list[int] = []
        self._versions: list[Version] = []

    def is_usable(self, version: Version) -> bool:
        """Tells whether the session has a version now, and it is as good as one that is made again."""
        return version.key in self._at_hand and version not in self._outdated and version not in self._remade

    def run_all(self, indexes: set[int]) -> None:
        self._steps += indexes
        for version in self._graph.current.values():
            self._require(version)
        while self._steps or self._versions:
            if self._versions:
                self._remake(self._versions.pop())
            elif (index := self._steps.pop()) not in self.run and self._graph.steps[index].kind != "file":
                self.run.add(index)
                for version in self._graph.needs[index].values():
                    self._require(version)
                for resource in self._graph.steps[index].writes:
                    # The steps that write it later have to leave it as it is now.
                    if resource == _DISPLAY or not (_can_be_put_back(resource) or resource.startswith(_LASTING)):
                        self._versions.append(self._graph.current[resource])

    def _require(self, version: Version) -> None:
        if not (self.is_usable(version) or version.resource.startswith(_LASTING)):
            self._versions.append(version)

    def _remake(self, version: Version) -> None:
        if version in self._remade:
            return
        self._remade.add(version)
        self._steps.append(version.index)
        if version.previous and not _can_be_put_back(version.resource):
            self._versions.append(version.previous)
        elif version.previous:
            self._require(version.previous)
        # What shares an object with it has to share the new one.
        if len(group := version.binding.group) > 1 or (group and version.resource not in group):
            members = (self._graph.current[each] for each in group)
            self._versions += [each for each in members if each.index >= version.binding.start]


def _can_be_put_back(resource: Resource) -> bool:
    return resource.startswith(VARIABLE) or is_in_workspace(resource)


def _shape(step: Step) -> object:
    return set(step.reads), set(step.binds), set(step.changes), set(step.deletes), set(step.shares), step.constants()


def _edited(step: Step, code: str) -> Step:
    """Returns what a cell will most likely do with other code."""
    words, recipes = set(re.findall(r"[^\W\d]\w*", code)), set()
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        tree = ast.parse(code)
        words = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        recipes = {zlib.crc32((ast.get_source_segment(code, each) or "").encode()) for each in tree.body}
    kept = [it if it.recipe in recipes else it.model_copy(update={"kind": "other"}) for it in step.derivations]
    reads = {*(each for each in step.reads if not each.startswith((VARIABLE, TABLE))), *(VARIABLE + it for it in words)}
    changes = step.changes if step.family == PYTHON else [*{*step.changes, LANGUAGE + step.family}]
    update = {"code": code, "reads": sorted(reads), "changes": changes, "derivations": kept}
    return step.model_copy(update=update | {"ending": "ok", "ended_at": None, "env": []})
