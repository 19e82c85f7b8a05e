"""Which version of each resource every step has read, and so which steps a version needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernelexec.lineage.steps import FILE, Resource, Step


@dataclass(eq=False)
class Binding:
    """A resource, from the step that makes it anew to the next that does."""

    start: int
    group: "dict[Resource, Binding]" = field(default_factory=dict, repr=False)
    """These present bindings share something mutable with it, so a change to one may change all."""


@dataclass(eq=False, slots=True)
class Version:
    resource: Resource
    index: int
    """This is the place of the step that made it."""
    binding: Binding
    previous: "Version | None" = field(default=None, repr=False)
    """If the step has changed the resource, this is what it began with."""
    is_gone: bool = False

    @property
    def key(self) -> tuple[Resource, int]:
        return self.resource, self.index


class Graph:
    """The cost of adding a step does not depend on how many there are."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps: list[Step] = []
        self.needs: list[dict[Resource, Version]] = []
        self.made: list[list[Version]] = []
        self.current: dict[Resource, Version] = {}
        self.is_traced = True
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        index, current, made = len(self.steps), self.current, dict[Resource, Version]()
        before = {name: current[name] for name in (*step.reads, *step.changes) if name in current}
        self.steps.append(step)
        self.needs.append(before)
        self.is_traced &= not step.is_untraced
        for resource in step.changes:
            for member in list(before[resource].binding.group) if resource in before else ():
                if member not in made:
                    made[member] = Version(member, index, current[member].binding, current[member])
        groups = {name: each.binding.group for name, each in before.items()}
        for resource in (*step.binds, *step.deletes, *(each for each in step.changes if each not in made)):
            if resource in current:
                current[resource].binding.group.pop(resource, None)
            binding = Binding(index)
            binding.group[resource] = binding
            made[resource] = Version(resource, index, binding, is_gone=resource in step.deletes)
        current |= made
        for one, other, is_earlier in step.shares:
            # A group that has been joined to another is left with its members, through whom the whole is found.
            group = groups.get(other) if is_earlier else other in current and current[other].binding.group
            if group and one in current:
                _join(current[one].binding.group, next(iter(group.values())).group)
        self.made.append(list(made.values()))

    def find(self, resource: Resource) -> Version | None:
        version = self.current.get(resource)
        return None if version is None or version.is_gone else version

    def is_from_outside(self, version: Version) -> bool:
        return self.steps[version.index].kind == "file"

    def index_of(self, cell: int) -> int | None:
        found = (index for index, step in enumerate(self.steps) if step.kind == "cell" and step.cell == cell)
        return max(found, default=None)

    def slice(self, versions: Iterable[Version] = (), index: int | None = None) -> list[int]:
        """Returns the steps that it takes to make some versions, or to run one step, in order."""
        if not self.is_traced:
            return list(range(len(self.steps) if index is None else index + 1))
        found = set[int]() if index is None else {index}
        waiting, seen = [*versions, *(() if index is None else self.needs[index].values())], set[Version]()
        while waiting:
            if (version := waiting.pop()) not in seen:
                seen.add(version)
                waiting += filter(None, [version.previous])
                if version.index not in found:
                    found.add(version.index)
                    waiting += self.needs[version.index].values()
        return sorted(found)


def _join(one: dict[Resource, Binding], other: dict[Resource, Binding]) -> None:
    if one is not other:
        small, large = sorted((one, other), key=len)
        large |= small
        for binding in small.values():
            binding.group = large


def on_latest_inputs(steps: list[Step]) -> tuple[list[Step], set[int]]:
    """Returns the history as if each upload had been the latest from the start, and the steps that read another."""
    arrivals = {step.binds[0]: step for step in steps if step.kind == "file"}
    kept, outdated, placed = list[Step](), set[int](), set[Resource]()
    is_latest: dict[Resource, bool] = {}
    for step in steps:
        if step.kind == "file":
            file = step.binds[0]
            is_latest[file] = step.stamps == arrivals[file].stamps
            if file not in placed:
                placed.add(file)
                kept.append(arrivals[file])
            elif is_latest[file] and any(file in each.writes for each in kept if each.kind == "cell"):
                # Cells have changed the earlier one, and will now have changed this one by here.
                is_latest[file] = False
            continue
        if not all(is_latest.get(each, True) for each in (*step.reads, *step.changes)):
            outdated.add(len(kept))
        for file in _files(step.binds):
            is_latest.pop(file, None)
        kept.append(step)
    return kept, outdated


def _files(resources: Iterable[Resource]) -> Iterator[Resource]:
    return (each for each in resources if each.startswith(FILE))
