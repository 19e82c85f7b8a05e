"""The keyword arguments that editors and type checkers see behind each `**options`, and what they mean.

These are the types that a caller may give. Defaults and limits are in the models that check them, such as `Options`,
and tests/test_keywords.py holds the two together. An option that some executor names as a parameter has a class to
itself, since a keyword cannot be declared in both ways.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from kernelexec.api.streaming import TextCallback
from kernelexec.backends.cell import InputFiles
from kernelexec.network.secrets import Secret
from kernelexec.platforms import Mount, Share
from kernelexec.workspace.names import AnyPath


class NoKeywords(TypedDict):
    """For a function that has its own way with other keywords, which a type checker should still report."""


class _AnyExecutor(TypedDict, total=False):
    env: Mapping[str, str] | None
    """Environment variables to add for every cell."""
    on_audit: Callable[[Any], object] | None
    """A function that gets each `AuditEvent`."""


class _TimeoutKeywords(TypedDict, total=False):
    timeout: float
    """The seconds that a cell may take."""


class _Memory(TypedDict, total=False):
    max_memory: float | Literal["auto"] | None
    """The MB that a session may use, "auto" for a third of the machine's memory, or None for no limit."""


class _Modules(TypedDict, total=False):
    allowed_modules: Collection[str] | None
    """What cells may import. None allows all."""


class _OutputKeywords(TypedDict, total=False):
    max_output: int
    """The characters to keep in each text field of a result."""


class _HostToolKeywords(TypedDict, total=False):
    tools: Mapping[str, Callable[..., Any]] | None
    """Functions of the host's that cells can call, by name."""


class _Ttl(TypedDict, total=False):
    ttl: float
    """The seconds for which a session is kept after its last use."""


class _KernelKeywords(_AnyExecutor, _OutputKeywords, _HostToolKeywords, _Ttl, total=False):
    python: str | Path | None
    """Another interpreter or virtual environment, which has ipykernel and cloudpickle."""
    kernel: str | None
    """An installed kernelspec to run Python cells."""
    preload: Sequence[str] | None
    """Modules to import ahead of sessions. None means the `analysis` libraries and the executor's `packages`."""
    max_sessions: int
    """The most kernels that run at once."""
    idle_timeout: float | None
    """The seconds after which an idle kernel is ended, or None for never."""
    max_snapshot_memory: float | None
    """The MB that a session's snapshots may hold."""
    max_undo_disk: float
    """The MB of file content that a session keeps for rollback and undo."""
    undo_depth: int | None
    """How many cells can be undone. None means 1 where the kernel has snapshots, and 0 elsewhere."""
    state_dir: AnyPath | None
    """A folder, or a bucket's URL, in which sessions are saved, so that they outlive this process."""
    secrets: Mapping[str, Secret]
    """Keys that cells use and never see, by the name of their environment variable."""


class _DirectoryKeywords(TypedDict, total=False):
    working_directory: AnyPath | None
    """A folder of yours to be every session's workspace."""


class _Confined(_KernelKeywords, total=False):
    network: bool | Collection[str]
    """Whether cells can reach the network, or the hosts that they can."""
    packages: AnyPath | Collection[AnyPath] | None
    """Requirements or wheels to install for every session."""
    mounts: Collection[AnyPath | Mount] | None
    """The host's paths that cells see. A plain path is read-only."""
    max_processes: int
    """The most processes that a session may have."""
    max_open_files: int
    """The most files that each process may have open."""
    max_file_size: float
    """The MB that one file may grow to."""


class LocalKeywords(_KernelKeywords, _Memory):
    pass


class _SandboxKeywords(_Confined, total=False):
    isolation: Literal["auto", "namespaces", "landlock", "portable"]
    """The kind of sandbox to require."""
    max_disk: float
    """The MB that a session's files may take."""


class BuiltInKeywords(_SandboxKeywords, _DirectoryKeywords):
    pass


class ContainerKeywords(_Confined, _DirectoryKeywords, _TimeoutKeywords, _Memory, _Modules):
    pass


class _ClusterKeywords(TypedDict, total=False):
    namespace: str
    """The Ray namespace. Drivers in the same one share their sessions."""
    node_resource: str | None
    """A custom resource that a node must have to be given sessions."""
    cluster_timeout: float
    """The seconds that a driver waits for the cluster or for room in it, and a node for a driver that has gone."""


class RayKeywords(BuiltInKeywords, _TimeoutKeywords, _Memory, _Modules, _ClusterKeywords):
    pass


class _Client(TypedDict, total=False):
    retry_timeout: float
    """The seconds for which a request is tried again, while the server is busy or has gone away."""
    reply_timeout: float
    """The seconds that the server may take over a reply, beyond the time that the work itself is allowed."""


class RemoteKeywords(_AnyExecutor, _HostToolKeywords, _Client, total=False):
    timeout: float | None
    """The seconds that a cell may take. None leaves it to the server."""


class VertexKeywords(_AnyExecutor, _TimeoutKeywords, _OutputKeywords):
    pass


class E2BKeywords(VertexKeywords, _Ttl):
    pass


class ManagerKeywords(BuiltInKeywords, ContainerKeywords, total=False):
    container_image: str
    """The image from which containers start."""
    docker_config: Mapping[str, Any] | None
    """Settings of the containers, as for `ContainerCodeExecutor`."""


class _E2BAccountKeywords(TypedDict, total=False):
    api_key: str | None
    api_url: str | None
    sandbox_url: str | None


class AgKitKeywords(_SandboxKeywords, _TimeoutKeywords, _Memory, _Modules, _E2BAccountKeywords):
    pass


class ExecutorKeywords(ManagerKeywords, _ClusterKeywords, _Client, _E2BAccountKeywords, total=False):
    """What any executor takes, for a caller that does not know which it will get."""

    url: str
    token: str | None
    address: str | None
    project_id: str
    location: str
    credentials: Any
    http_options: Any


class SessionKeywords(TypedDict, total=False):
    mounts: Collection[AnyPath | Mount | Share] | None
    """Paths that this session sees, beside the executor's."""
    max_memory: float | Literal["auto"] | None
    """The MB that this session may use, or "auto"."""
    timeout: float | None
    """The seconds that each of this session's cells may take."""
    env: Mapping[str, str] | None
    """Environment variables to add to the executor's."""
    network: bool | Collection[str] | None
    """Whether this session can reach the network, or the hosts that it can."""
    secrets: Mapping[str, Secret] | None
    """Keys to add to the executor's."""
    cwd: AnyPath | None
    """The directory in which cells start, named as file calls name it. It is made if it is missing."""


class CellKeywords(TypedDict, total=False):
    """See `Session.run`."""

    timeout: float | None
    atomic: bool
    input_files: InputFiles | None
    env: Mapping[str, str] | None
    table_rows: int


class RunKeywords(CellKeywords, total=False):
    """See `Session.run`."""

    on_stdout: TextCallback | None
    on_stderr: TextCallback | None


class _Offer(TypedDict, total=False):
    name: str
    instructions: str
    max_timeout: float | None
    answer_after: float | None


class DefinitionKeywords(_Offer, total=False):
    """See `ToolDefinition`."""

    timeout: float | None
    max_memory: float | None
    network: bool | list[str] | None
    secrets: Mapping[str, list[str]] | None
    libraries: Iterable[str]
    programs: Iterable[str]
    workspace_path: str | None
    mounts: Iterable[tuple[str, bool]]


class ToolKeywords(_Offer, total=False):
    """See `CodeTool`."""

    session_id: str | Callable[[], str] | None
    languages: str | Iterable[str] | None
    max_chars: int
    max_images: int
