"""A session at one moment, as names of chunks."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from kernelexec.state.chunks import DIGEST, Chunks, Content, digests_of
from kernelexec.state.trees import Files, FileVersion, Tree, contents_of
from kernelexec.workspace.scan import Signature

CheckedContent = tuple[tuple[Annotated[str, Field(pattern=f"^({DIGEST})?$")], Annotated[int, Field(ge=0)]], ...]


class Part(BaseModel):
    """One language's variables."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    content: CheckedContent
    cell: int
    """This is the session's cell count when the variables were as saved."""
    seeds: dict[str, str | None]
    memory: int | None = None
    """The variables took this many bytes while they were live, if that is known."""
    is_forked: bool = False
    """If true, the random number generators that no cell seeded are seeded anew once the variables have loaded."""
    reseed: bool = False
    """If true, so are those that a cell seeded."""

    @property
    def changes_on_load(self) -> bool:
        return self.is_forked or self.reseed


@dataclass(frozen=True)
class State:
    """Each language's variables, and the files, among which is the record of cells."""

    execution_count: int
    parts: dict[str, Part]
    files: Files
    notices: list[str] = field(default_factory=list)
    """A session that goes on from here has to give these."""
    kept: Content = ()
    """These are the chunks of the values and files from outside that its lineage names."""

    def contents(self) -> list[Content]:
        return [*(part.content for part in self.parts.values()), *contents_of(self.files), self.kept]

    def digests(self) -> set[str]:
        return digests_of(self.contents())

    @property
    def size(self) -> int:
        """Returns the bytes of its chunks, whether or not other states share them."""
        return sum(size for name, size in {piece for content in self.contents() for piece in content} if name)

    def write(self, chunks: Chunks) -> Content:
        """Stores the state itself, as a document that shares its unchanged parts with those of other states."""
        fields = {
            "files": {name: list(map(_to_row, sorted(tree.entries.items()))) for name, tree in self.files.items()},
            "parts": {language: part.model_dump() for language, part in self.parts.items()},
            "execution_count": self.execution_count,
            "notices": self.notices,
            "kept": self.kept,
        }
        with chunks.adding() as batch:
            return batch.add_document(json.dumps(fields, separators=(",", ":")).encode())

    @classmethod
    def read(cls, chunks: Chunks, document: Content) -> Self:
        fields = json.loads(chunks.read_document(document))
        files = {name: Tree(dict(map(_from_row, rows))) for name, rows in fields["files"].items()}
        parts = {language: Part.model_validate(part) for language, part in fields["parts"].items()}
        return cls(
            fields["execution_count"], parts, files, fields["notices"], tuple(map(tuple, fields.get("kept", ())))
        )


def _to_row(item: tuple[str, FileVersion]) -> list[Any]:
    """Returns a file as it is saved. Each has a copy, so none has a `problem`."""
    path, ((inode, size, mtime_ns, _, mode, links), target, attributes, content, stamp, _) = item
    return [path, mode, size, mtime_ns, links, target, attributes, content, inode, stamp]


def _from_row(row: list[Any]) -> tuple[str, FileVersion]:
    path, mode, size, mtime_ns, links, target, attributes, content, inode, stamp = row
    status = Signature(inode, size, mtime_ns, 0, mode, links)
    return path, FileVersion(status, target, tuple(map(tuple, attributes)), tuple(map(tuple, content or ())), stamp)
