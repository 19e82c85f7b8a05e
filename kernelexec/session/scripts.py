"""Makes the script for one of a session's results, with the input files that it needs."""

import difflib
import functools
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelexec.background import offload
from kernelexec.errors import NotFoundError, VariableNotFoundError, WorkspaceError, WorkspaceFileNotFoundError
from kernelexec.kernel import requests, transfer
from kernelexec.kernel.languages import PYTHON
from kernelexec.lineage import rendering
from kernelexec.lineage.graph import Graph, on_latest_inputs
from kernelexec.lineage.record import Record
from kernelexec.lineage.steps import FILE, TABLE, VARIABLE, Resource, is_in_workspace, name_of
from kernelexec.models import Script, Stale
from kernelexec.session.files import Touched
from kernelexec.session.runtime import Runtime
from kernelexec.state.chunks import Content, piece_of
from kernelexec.workspace import names

_LARGEST_MODULE = 2**20


@dataclass(frozen=True)
class Slice:
    """The steps behind a result."""

    renderer: rendering.Renderer
    indexes: list[int]
    inputs: list[str]
    title: str
    resource: Resource | None
    """This is None if the result is a cell's output."""
    modules: list[str]
    """The host's values need these."""

    def sections(self, *, with_tools: bool = False) -> list[rendering.Section]:
        found = self.renderer.sections(self.indexes, with_tools=with_tools)
        if self.resource and self.resource.startswith(TABLE):
            found.append(rendering.Section(None, rendering.table_as_frame(name_of(self.resource))))
        return found


class Scripts:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tracker = runtime.tracker
        self._folder = runtime.files.folder

    async def list_stale(self) -> list[Stale]:
        return (await self._runtime.lineage()).staleness.every_stale()

    async def get_script(self, variable: str | None, file: str | None, cell: int | None) -> Script:
        found = await self.find(variable, file, cell)
        sections = await offload(found.sections)
        own_modules = await offload(self._read_modules, found.inputs)
        bare = rendering.as_program(sections, shows_last=found.resource is None)
        request = requests.Requirements("\n".join([bare, *own_modules]), found.modules)
        pins = (await self._runtime.query(request)).names if self._has_own_worker else []
        pins = [each for each in pins if re.fullmatch(r"[\w.-]+==[\w.+!-]+", each)]
        header, codes = rendering.header(found.title, pins, found.inputs), [each.code for each in sections]
        steps = (found.renderer.graph.steps[index] for index in found.indexes)
        return Script(
            code=f"{header}\n\n{bare}",
            cells=[step.cell for step in steps if step.kind == "cell"],
            inputs=found.inputs,
            requirements=pins,
            notebook_cells=[f"{header}\n\n{rendering.setup_for(codes)}".strip(), *codes],
        )

    async def for_name(self, name: str) -> Script:
        """Returns the script for a cell's number, a variable or a file, whichever the name is."""
        if name.isascii() and name.isdigit() and len(name) < 10:
            return await self.get_script(None, None, int(name))
        is_file = not name.isidentifier() or (await self._runtime.lineage()).graph.find(FILE + name)
        return await self.get_script(None if is_file else name, name if is_file else None, None)

    async def find(self, variable: str | None, file: str | None, cell: int | None) -> Slice:
        record = await self._runtime.lineage()
        graph = await offload(lambda: Graph(on_latest_inputs(record.graph.steps)[0]))
        resource = None
        if cell is not None:
            title, indexes = f"the output of cell {cell}", graph.slice(index=index_of(graph, cell))
        else:
            resource = await (self._variable(graph, variable) if variable else self._file(graph, file or ""))
            title = f"the {resource.partition(':')[0]} {name_of(resource)!r}"
            indexes = graph.slice(filter(None, [graph.find(resource)]))
        copies: dict[tuple[int, str], str] = {}
        inputs, modules = await self._files_for(record, graph, indexes, copies), list[str]()
        for index in indexes:
            step = graph.steps[index]
            values = {step.code: [step.content]} if step.kind == "value" else step.answers
            for name, contents in values.items():
                if contents and all(map(self._tracker.copies.has, contents)) and self._has_own_worker:
                    kept = [each for each in contents if each is not None]
                    path = copies[index, name] = _copy_name(f"{name}.pickle", kept)
                    modules += await self._write_pickle(path, kept, as_list=step.kind == "cell")
                    inputs.append(path)
        renderer = rendering.Renderer(graph, self._folder.aliases, copies)
        return Slice(renderer, indexes, sorted(set(inputs)), title, resource, modules)

    @property
    def _has_own_worker(self) -> bool:
        return self._runtime.settings.provisioner.python_worker == "python"

    async def _variable(self, graph: Graph, name: str) -> Resource:
        found = [each for each in (graph.find(VARIABLE + name), graph.find(TABLE + name.lower())) if each]
        if found:
            return max(found, key=lambda each: each.index).resource
        known = [name_of(each) for each in graph.current if each.startswith((VARIABLE, TABLE)) and graph.find(each)]
        if not graph.is_traced:
            known += [each.name for each in (await self._runtime.query(requests.Variables())).variables]
        if name not in known:
            raise _not_found(VariableNotFoundError, "No cell has made a variable", name, known)
        return VARIABLE + name

    async def _file(self, graph: Graph, path: str) -> Resource:
        path = names.escape("/".join(names.split(path, self._folder.aliases)))
        made = [it for it in map(graph.find, graph.current) if it and is_in_workspace(it.resource)]
        known = [name_of(each.resource) for each in made if not graph.is_from_outside(each)]
        is_there = await offload(self._tracker.stamp, FILE + path)
        if is_there and (path in known or not graph.is_traced):
            return FILE + path
        if is_there:
            raise NotFoundError(
                f"The file {names.quote(path)} came from outside the session's cells, and has no script"
            )
        raise _not_found(WorkspaceFileNotFoundError, "The workspace has no file", path, set(known) - {path})

    async def _files_for(
        self, record: Record, graph: Graph, indexes: list[int], copies: dict[tuple[int, str], str]
    ) -> list[str]:
        """Returns the files that the steps read. Of one that they change, the script gets a copy."""
        written = {each for index in indexes if graph.steps[index].kind == "cell" for each in graph.steps[index].writes}
        inputs = [] if graph.is_traced else await self._uploads()
        for index in indexes:
            if (step := graph.steps[index]).kind != "file":
                continue
            (file, stamp), path = next(iter(step.stamps.items())), name_of(step.binds[0])
            is_there = await offload(self._tracker.stamp, file) == stamp
            if not is_in_workspace(file) or (is_there and file not in written):
                inputs.append(path)
                continue
            with self._runtime.archive.stored.chunks.in_use():
                content = await offload(self._read, path) if is_there else record.originals.get((file, stamp))
                if content is None or not self._tracker.copies.has(content):
                    raise WorkspaceFileNotFoundError(
                        f"The script needs {names.quote(path)} as it was uploaded. It has been changed or removed "
                        "since, and no copy was kept. Upload it again."
                    )
                inputs.append(copy := _copy_name(posixpath.basename(path), [content]))
                copies[index, path] = copy
                await self._write(copy, functools.partial(self._tracker.copies.put, content, self._folder, copy))
        return inputs

    async def _uploads(self) -> list[str]:
        paths = await self._runtime.files.uploads()
        return await offload(lambda: [path for path in paths if self._tracker.stamp(FILE + path)])

    def _read(self, path: str) -> Content:
        with self._folder.open_read(path) as file:
            return self._tracker.copies.read(file)

    def _read_modules(self, inputs: list[str]) -> list[str]:
        found = []
        for path in inputs:
            if path.endswith(".py") and not path.startswith("/"):
                with self._folder.open_read(path) as file:
                    found.append(file.read(_LARGEST_MODULE).decode(errors="replace"))
        return found

    async def _write_pickle(self, path: str, contents: list[Content], *, as_list: bool) -> list[str]:
        """Has the sandbox write some values in a form that plain Python reads. Returns the modules that they need."""
        copies, kernel = self._tracker.copies, (await self._runtime.prepare(PYTHON)).kernel

        def hand_over() -> list[str]:
            for number, content in enumerate(contents):
                with payload.create(str(number)) as file:
                    copies.write(content, file)
            return [payload.inside(str(number)) for number in range(len(contents))]

        def take() -> None:
            with self._runtime.archive.stored.chunks.in_use(), payload.open() as file:
                copies.put(copies.read(file), self._folder, path)

        async with transfer.payload(kernel) as payload:
            reply = await self._runtime.query(requests.ToPickle(await offload(hand_over), payload.path_inside, as_list))
            await self._write(path, take)
        return reply.names

    async def _write(self, path: str, write: Callable[[], None]) -> None:
        try:
            await self._runtime.files.change(write, [Touched(self._folder.root, path)], {})
        except OSError as error:
            raise WorkspaceError(f"The script's input {path!r} cannot be written: {error.strerror}") from error


def index_of(graph: Graph, cell: int) -> int:
    if (index := graph.index_of(cell)) is not None:
        return index
    known = [step.cell for step in graph.steps if step.kind == "cell"]
    nearest = f" The nearest is {min(known, key=lambda each: abs(each - cell))}." if known else ""
    raise NotFoundError(f"Cell {cell} has not run, or was taken back, or is from before a restart.{nearest}")


def _copy_name(name: str, contents: Sequence[Content]) -> str:
    """Names a copy after its content, so that it takes no other file's place."""
    stem, suffix = posixpath.splitext(re.sub(r"[^\w.-]", "_", name)[-100:])
    return f"{stem}-{piece_of(repr(contents).encode())[0][:8]}{suffix}"


def _not_found(error: type[NotFoundError], problem: str, name: str, known: Sequence[str] | set[str]) -> NotFoundError:
    similar = difflib.get_close_matches(name[:200], known, n=1)
    return error(f"{problem} {name!r:.300}." + (f" Did you mean {similar[0]!r}?" if similar else ""))
