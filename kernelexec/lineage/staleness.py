"""Finds the values and files whose inputs have been replaced or redefined since they were made."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from kernelexec.lineage.steps import FILE, TABLE, VARIABLE, Derivation, Labels, Resource, Step, name_of
from kernelexec.models import Finding, Stale
from kernelexec.workspace.names import quote

MOST_INPUTS = 200
"""A value remembers this many of its inputs, so that a long chain of cells costs no more than a short one."""
_MOST_NAMED = 8

_Key = tuple[Resource, str | None]
"""This is a resource, and one of its columns or else all of it."""


@dataclass(eq=False, slots=True)
class _Part:
    """One definition of a value, or of one of its columns."""

    digest: int
    """Two definitions have the same if they come from the same text and the same inputs."""
    cell: int | None
    inputs: "dict[_Key, _Part]" = field(default_factory=dict, repr=False)
    """These are all that it was made from, directly or not, as they were then."""
    parents: "list[tuple[Resource, _Part]]" = field(default_factory=list, repr=False)
    is_constant: bool = False
    is_used_at_once: bool = False
    """Its own cell has made something else of it."""
    told: set[int] = field(default_factory=set)
    """These are the digests of the causes that the model has heard of."""


@dataclass
class _Value:
    base: _Part
    whole: _Part
    """This changes with any column, but not when one is added."""
    columns: dict[str, _Part] = field(default_factory=dict)


@dataclass(frozen=True)
class _Cause:
    key: _Key
    present: _Part

    def __str__(self) -> str:
        resource, label = self.key
        if resource.startswith(FILE):
            how = "replaced" if self.present.cell is None else f"written again by cell {self.present.cell}"
            return f"{quote(name_of(resource))} was {how}"
        shown = f"`{name_of(resource)}`" if label is None else f"`{name_of(resource)}[{label!r}]`"
        return f"{shown} was {'replaced' if self.present.cell is None else f'redefined in cell {self.present.cell}'}"


class Staleness:
    def __init__(self) -> None:
        self._values: dict[Resource, _Value] = {}
        self.input_files: set[Resource] = set()
        """Something has been made from each of these."""

    def add(self, step: Step) -> list[Finding]:
        """Takes in a step, and returns what its cell should be told."""
        if step.kind != "cell":
            part = _Part(hash((step.content or step.cell, *step.stamps.values())), None)
            self._values[step.binds[0]] = _Value(part, part)
            return []
        used: list[tuple[Resource, _Part, _Cause]] = []
        fresh: set[tuple[Resource, int]] = set()
        made: list[_Part] = []
        for derivation in step.derivations:
            for resource, labels in derivation.sources.items():
                fresh |= {(resource, part.digest) for _, part in self._definitions(resource, labels)}
                for part in self._parts(resource, labels):
                    fresh |= {(key[0], each.digest) for key, each in part.inputs.items()}
                    if part not in made:
                        used += [(resource, part, cause) for cause in islice(self._causes(resource, part), 1)]
            made += self._derive(derivation, step.cell)
        accounted = {target for each in step.derivations for target in each.targets}
        for resource in (*step.deletes, *(each for each in step.binds if each not in accounted)):
            self._values.pop(resource, None)
        # A cell that has both the old and the new is comparing them.
        used = [each for each in used if (each[2].key[0], each[2].present.digest) not in fresh]
        untold = [each for each in used if each[2].present.digest not in each[1].told]
        for part in (*made, *(part for _, part, _ in used)):
            part.told |= {cause.present.digest for _, _, cause in used}
        return [self._finding(untold)] if untold else []

    def every_stale(self) -> list[Stale]:
        found = []
        for resource in self._values:
            causes = (cause for part in self._parts(resource, None) for cause in self._causes(resource, part))
            name, is_file = name_of(resource), resource.startswith(FILE)
            if (is_file or not name.startswith("_")) and (cause := next(causes, None)):
                found.append(Stale(name=name, kind="file" if is_file else "variable", cause=str(cause)))
        return found

    def _parts(self, resource: Resource, labels: Labels) -> Iterable[_Part]:
        """Returns the definitions whose inputs a use of some columns, or of all, takes on."""
        if not (value := self._values.get(resource)):
            return []
        if labels is None:
            return [value.base, *value.columns.values()]
        return dict.fromkeys(value.columns.get(label, value.base) for label in labels)

    def _definitions(self, resource: Resource, labels: Labels) -> Iterator[tuple[_Key, _Part]]:
        for label in [None] if labels is None else labels:
            if part := self._present((resource, label)):
                yield (resource, label), part

    def _present(self, key: _Key) -> _Part | None:
        if not (value := self._values.get(key[0])):
            return None
        return value.whole if key[1] is None else value.columns.get(key[1], value.base)

    def _causes(self, resource: Resource, part: _Part) -> Iterator[_Cause]:
        """Yields the inputs that are no longer as they were, files first."""
        outdated = [
            _Cause(key, present)
            for key, earlier in part.inputs.items()
            if (present := self._present(key)) and present.digest != earlier.digest
            # A name that one cell after another fills and uses is scratch.
            if not (earlier.cell == part.cell and present.is_used_at_once and not present.is_constant)
            if not self._was_fed_back(resource, part, present)
        ]
        return iter(sorted(outdated, key=lambda cause: not cause.key[0].startswith(FILE)))

    def _was_fed_back(self, resource: Resource, part: _Part, present: _Part) -> bool:
        """Tells whether an input was redefined from the value itself, as when its mean fills a column's gaps."""
        return any(key[0] == resource and each.digest == part.digest for key, each in present.inputs.items())

    def _derive(self, derivation: Derivation, cell: int) -> Iterable[_Part]:
        if derivation.kind == "import" or not derivation.targets:
            for target in derivation.targets:
                self._values.pop(target, None)
            return []
        inputs: dict[_Key, _Part] = {}
        parents = [(name, part) for name, labels in derivation.sources.items() for part in self._parts(name, labels)]
        for resource, part in parents:
            inputs |= self._inherited(resource, part, inputs)
        direct = {key: it for name, labels in derivation.sources.items() for key, it in self._definitions(name, labels)}
        for (resource, _), part in direct.items():
            part.is_used_at_once |= part.cell == cell and resource not in derivation.targets
            if resource.startswith(FILE):
                self.input_files.add(resource)
        digest = hash((derivation.recipe, *sorted(part.digest for part in direct.values())))
        made = []
        for target, labels in derivation.targets.items():
            value = None if target in derivation.binds else self._values.get(target)
            earlier = list(self._parts(target, None)) if value and labels is None else []
            every = {key: each for part in earlier for key, each in part.inputs.items()} | inputs | direct
            own = _trimmed({key: each for key, each in every.items() if key[0] != target})
            part = _Part(
                hash((digest, *(each.digest for each in earlier))),
                cell,
                own,
                [*parents, *((target, each) for each in earlier)],
                is_constant=derivation.kind == "constant",
            )
            self._define(target, value, labels, part)
            made.append(part)
        return made

    def _inherited(self, resource: Resource, part: _Part, known: dict[_Key, _Part]) -> dict[_Key, _Part]:
        """Returns a source's inputs that are current or make it stale. A current one wins over an earlier one."""
        causes = {cause.key for cause in self._causes(resource, part)}
        return {
            key: each
            for key, each in part.inputs.items()
            if (key in causes and key not in known) or getattr(self._present(key), "digest", None) == each.digest
        }

    def _define(self, target: Resource, value: _Value | None, labels: Labels, part: _Part) -> None:
        if value is None or labels is None:
            self._values[target] = _Value(part, part)
            return
        for label in labels:
            if not label.startswith("+"):
                value.whole = part
            value.columns[label[1:]] = part

    def _finding(self, used: list[tuple[Resource, _Part, _Cause]]) -> Finding:
        names = list(dict.fromkeys(_shown(resource) for resource, _, _ in used))
        cells = sorted(self._cells_to_run([(resource, part) for resource, part, _ in used]))
        causes = list(dict.fromkeys(str(cause) for _, _, cause in used))
        text = (
            f"{_listed(names)} {'is' if len(names) == 1 else 'are'} stale: {_listed(causes[:2])} since. "
            f"Run the code of {'cell' if len(cells) == 1 else 'cells'} {_listed(list(map(str, cells)))} again."
        )
        return Finding(kind="stale", text=" ".join(text.split()), count=len(names))

    def _cells_to_run(self, waiting: list[tuple[Resource, _Part]]) -> set[int]:
        seen = set[_Part]()
        while waiting:
            _, part = waiting.pop()
            if part not in seen:
                seen.add(part)
                waiting += [(name, it) for name, it in part.parents if self._needs_a_run(name, it)]
        return {part.cell for part in seen if part.cell is not None}

    def _needs_a_run(self, resource: Resource, part: _Part) -> bool:
        """An earlier definition needs none if its name has been brought up to date since."""
        is_stale = any(any(self._causes(resource, each)) for each in self._parts(resource, None))
        return is_stale and any(self._causes(resource, part))


def _trimmed(inputs: dict[_Key, _Part]) -> dict[_Key, _Part]:
    if len(inputs) <= MOST_INPUTS:
        return inputs
    return dict(sorted(inputs.items(), key=lambda item: not item[0][0].startswith((VARIABLE, TABLE)))[-MOST_INPUTS:])


def _shown(resource: Resource) -> str:
    return quote(name_of(resource)) if resource.startswith(FILE) else f"`{name_of(resource)}`"


def _listed(items: list[str]) -> str:
    if len(items) > _MOST_NAMED:
        items = [*items[: _MOST_NAMED - 1], f"{len(items) - _MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
