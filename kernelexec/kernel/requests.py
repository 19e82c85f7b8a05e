"""All that the host sends to a running kernel. On the wire, a message's type is its class's name in snake case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, dataclass_transform, get_args

from pydantic.alias_generators import to_snake

from kernelexec.kernel import replies
from kernelexec.kernel.replies import LookupReply, NamesReply, R_co, Reply, TextReply
from kernelexec_kernel.wire import Message


@dataclass_transform(frozen_default=True)
class Order:
    """A message to the front, which sends no reply."""

    type: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.type = to_snake(cls.__name__)
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def encode(self) -> Message:
        return {"type": self.type, **vars(self)}


class Request(Order, Generic[R_co]):
    """A message that gets one reply, of the class that is its type argument."""

    @property
    def reply_type(self) -> "type[R_co]":
        declared: Any = self.__orig_bases__[0]  # type: ignore[attr-defined]
        return get_args(declared)[0]  # type: ignore[no-any-return]


# Cells


class Start(Request[replies.StartReply]):
    """Starts a worker, or readies one that has come from a snapshot."""

    mappings: str = ""


class Execute(Request[replies.CellReply]):
    code: str
    number: int
    language: str
    env: Mapping[str, str]
    snapshot: int | None = None
    """The worker takes this snapshot as soon as the cell has succeeded."""
    tools: Sequence[Message] = ()
    table_rows: int = 0
    is_last: bool = False
    is_last_if_it_exits: bool = False


class ExplainStop(Request[replies.StopReply]):
    """Asks the worker, or the one that has taken its place, where a cell met a limit and what to try."""

    reason: str
    code: str
    number: int
    last_words: str


class Interrupt(Order):
    """Stops the running request."""


class ToolResult(Order):
    """Answers a cell's call of a host function, with the file that has the value unless something was raised."""

    call: int
    path: str
    raised: Message | None


class Finish(Request[Reply]):
    """Runs the exit handlers and closes the files. If the session goes on from a save, that lacks `unsaved`."""

    unsaved: list[str] | None


class Complete(Request[replies.CompletionReply]):
    code: str
    cursor: int


class Inspect(Request[TextReply]):
    code: str
    cursor: int
    detail: int


class DescribeFiles(Request[replies.DescriptionsReply]):
    """Asks the `uploads` worker what it takes to read each of these files in the workspace."""

    paths: list[str]


# Variables, which cross in the file at `path`


class Variables(Request[replies.VariablesReply]):
    """Lists the variables."""

    with_past: bool = False
    """Python also says where they came from, and what is imported."""


class OfferAnswers(Request[Reply]):
    """Gives the text that the next cell is to print for each of its `%whos` and `%script` lines."""

    answers: Mapping[str, str]


class UndefinedNames(Request[replies.UndefinedReply]):
    """Asks which of the names that `code` would import or bind do not exist."""

    code: str


class SetVariable(Request[LookupReply]):
    name: str
    path: str


class UnsetVariable(Request[LookupReply]):
    name: str


class GetVariable(Request[LookupReply]):
    name: str
    path: str
    allow_pickle: bool


class GetTable(Request[replies.TableReply]):
    """Asks for a page of a table, which comes in the reply."""

    name: str
    offset: int
    limit: int
    sort: str | None
    descending: bool


class Save(Request[replies.SaveReply]):
    path: str
    known: Sequence[str] = ()
    """The host has these chunks already."""
    skip: Sequence[str] = ()
    apart: bool = False
    """A child of the worker does the saving, so that a crash loses nothing."""


class Load(Request[replies.LoadReply]):
    path: str
    pieces: Sequence[tuple[str, int, int]]
    """If there are any, these parts of files stand in for `path`: each is a file, an offset and a size."""
    warily: bool = False
    """An earlier worker died of this load."""


class Reseed(Request[Reply]):
    """Seeds anew the random number generators that no cell seeded, or all."""

    seeded_too: bool


# Lineage


class SetAside(Request[Reply]):
    """Begins a rerun, in which these names have no values until they are made again or put back."""

    names: list[str]


class PutBack(Request[Reply]):
    names: list[str]
    is_last: bool = False
    """This ends the rerun."""


class ToPickle(Request[NamesReply]):
    """Writes values as a plain pickle, and returns the modules that it takes to load them."""

    sources: list[str]
    path: str
    as_list: bool


class Requirements(Request[NamesReply]):
    """Asks for the pinned packages that some code needs, with those of further modules."""

    code: str
    modules: list[str]


class CompareVariable(Request[replies.ComparisonReply]):
    """Asks how a variable differs from the value in the file at `path`."""

    name: str
    path: str


class CompareFile(Request[replies.ComparisonReply]):
    """Asks how a file in the workspace differs from the one at `path`."""

    name: str
    path: str


# Python's DataFrames, for SQL


class StaleNames(Request[NamesReply]):
    """Asks which of the names in `code` SQL has not been told about in this version of Python's state."""

    code: str
    version: int


class ExportFrames(Request[NamesReply]):
    names: list[str]
    path: str


class ImportFrames(Request[NamesReply]):
    names: list[str]
    path: str
    frames: list[str]
    seeds: Mapping[str, object]


class ForgetFrames(Request[NamesReply]):
    """Says that Python has no DataFrames."""


# SQL's tables, for Python


class WantedTables(Request[replies.WantedReply]):
    """Asks Python which names `code` reads."""

    code: str


class ChangedTables(Request[NamesReply]):
    """Asks SQL which of the names no longer have these stamps."""

    stamps: Mapping[str, str]


class ExportTables(Request[NamesReply]):
    names: list[str]
    read: list[str]
    """Only these need their rows."""
    path: str
    room: int | None
    """The tables may take this many bytes."""


class ImportTables(Request[NamesReply]):
    path: str


# Snapshots and branches


class Snapshot(Request[Reply]):
    snapshot: int


class Keep(Order):
    """Ends all snapshots but these. None stands for a worker that has done nothing."""

    latest: int | None
    earlier: list[int | None]


class Replace(Request[LookupReply]):
    """Swaps a worker for one from a snapshot, or with None for a fresh one."""

    snapshot: int | None


class SaveSnapshot(Request[replies.SaveReply]):
    """Saves a snapshot's variables. It is the one request that can run beside another."""

    snapshot: int
    path: str
    known: Sequence[str]
    seconds: float
    apart: bool = True


class MakeWay(Request[replies.MoveReply]):
    """Moves the session out of the sandbox that a snapshot is in."""

    snapshot: int


class Branch(Order):
    """Sends a copy of a snapshot through the attached socket."""

    snapshot: int


class Adopt(Request[LookupReply]):
    """Makes the copy at the other end of the attached socket a worker, which opens its files in `folders` again."""

    folders: list[str]


# Packages


class Preload(Request[replies.PreloadReply]):
    modules: list[str]
    packages: list[str]


class ListPackages(Request[TextReply]):
    """Asks for the version of Python and the installed packages, as JSON."""


class Install(Request[Reply]):
    wheels: list[str]
    compile: bool = False


# Commands


class CommandOrder(Order):
    number: int

    def encode(self) -> Message:
        return {"type": "command", "do": self.type.removesuffix("_command"), **vars(self)}


class StartCommand(CommandOrder):
    command: str | list[str]
    cwd: str
    env: Mapping[str, str]
    pty: bool
    credit: int
    max_output: int | None


class InputCommand(CommandOrder):
    data: str
    close: bool


class MoreCommand(CommandOrder):
    """Lets the front send this many more bytes of output."""

    credit: int


class ResizeCommand(CommandOrder):
    rows: int
    columns: int


class SignalCommand(CommandOrder):
    signal: int
