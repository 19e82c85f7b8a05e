"""What one cell did to the files, which is what an undo takes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from kernelexec.state.restoration import Wanted
from kernelexec.state.trees import Files, FileVersion, Tree, contents_of, is_same


@dataclass(eq=False)
class Step:
    """The paths that differ between two records, by folder."""

    before: Files = field(default_factory=dict)
    """This has the earlier version of each path that had one."""
    after: dict[str, Wanted] = field(default_factory=dict)

    @classmethod
    def between(cls, earlier: Files, later: Files) -> Self | None:
        step = cls()
        for name in earlier.keys() & later.keys():
            back = later[name].changes_to(earlier[name])
            if back or earlier[name].unseen:
                versions: dict[str, FileVersion] = {path: each for path, each in back.items() if each}
                step.before[name] = Tree(versions, earlier[name].unseen, earlier[name].taken_ns)
                step.after[name] = {path: later[name].entries.get(path) for path in back}
        return step if step.after else None

    def to_undo(self, name: str, present: Tree) -> Wanted:
        """Returns the earlier version of each path in a folder that does not have it now."""
        earlier = {path: self.before[name].entries.get(path) for path in self.after[name]}
        return {path: each for path, each in earlier.items() if not is_same(each, present.entries.get(path))}

    def changed_since(self, name: str, present: Tree) -> list[str]:
        changed = (path for path, each in self.after[name].items() if not is_same(each, present.entries.get(path)))
        return [path for path in changed if not path.endswith("-shm")]  # SQLite writes to that even as it reads.


def trim(steps: Sequence[Step], present: Files, budget: int) -> None:
    """Keeps the copies that only the steps need within a budget, the newest and then the smallest first."""
    counted = {piece for content in contents_of(present) for piece in content}
    for step in reversed(steps):
        for name, tree in step.before.items():
            entries = dict(tree.entries)
            for path, entry in sorted(entries.items(), key=lambda each: each[1].status.size):
                own = set(entry.content or ()) - counted
                if (size := sum(length for digest, length in own if digest)) > budget:
                    entries[path] = entry._replace(content=None)
                else:
                    budget -= size
                    counted |= own
            step.before[name] = Tree(entries, tree.unseen, tree.taken_ns)
