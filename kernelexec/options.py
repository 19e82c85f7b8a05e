"""The options that executors and session managers share, and the checks on them."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from kernelexec.errors import OptionError
from kernelexec.network import secrets
from kernelexec.network.rules import check_network
from kernelexec.network.secrets import Secret
from kernelexec.system.machine import machine_memory
from kernelexec.tools import Tool, check_tools

LEAST_AUTO_MEMORY = 512
# Snapshots may hold twice as much again.
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_AUTO_SHARE = 1 / 3
_READ_AT_STARTUP = re.compile(r"TZ|HOME|LANG|LANGUAGE|(LC_|LD_|PYTHON|MPL|MATPLOTLIB|OMP_|OPENBLAS_|MKL_).*|.*_THREADS")


class DefaultSeconds(float):
    """A timeout that the builder has not chosen, and that gives way to any that the builder has."""

    def __repr__(self) -> str:
        return f"{self:g}"


def resolve_memory(value: Any, least: float = LEAST_AUTO_MEMORY) -> Any:
    """Returns the MB that "auto" means on this machine, and any other `max_memory` as it is."""
    if not isinstance(value, str):
        return value
    if value != "auto":
        raise ValueError("it should be a number of MB, or 'auto'")
    return max(least, int(machine_memory() * _AUTO_SHARE) >> 20)


def _keep_auto(value: object, check: Callable[[object], object]) -> object:
    checked = check(resolve_memory(value))
    return value if isinstance(value, str) else checked


def is_startup_variable(name: str) -> bool:
    """Tells whether an environment variable is read only when an interpreter or a library starts."""
    return _READ_AT_STARTUP.fullmatch(name) is not None


def _check_environment(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} or its value cannot be in an environment")
        os.fsencode(name + value)
    return env


def no_startup_variables(advice: str) -> AfterValidator:
    """Returns the check on an environment that is set only once the interpreter runs."""

    def check(env: dict[str, str]) -> dict[str, str]:
        for name in filter(is_startup_variable, env):
            raise ValueError(f"{name} is read when a kernel starts, {advice}")
        return env

    return AfterValidator(check)


def _check_secret_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name) or is_startup_variable(name) or name == "PATH":
        raise ValueError("a secret's name should be that of an environment variable of your own, such as API_KEY")
    return name


def _to_secret(value: object) -> Secret:
    if isinstance(value, dict) and "value" in value and value.keys() <= {"value", "hosts", "in_body"}:
        return Secret(**value)
    if not isinstance(value, Secret):
        raise ValueError("it should be a Secret, such as Secret(value, hosts=['api.example.com'])")
    return value


def _to_absolute_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError("it should be a path")
    if re.match(r"[A-Za-z][\w+]*://", os.fspath(value)):  # It would become a folder named after its scheme.
        raise ValueError("it should be a path on this machine, not a URL (see CHANGELOG.md)")
    return Path(value).expanduser().absolute()


def _to_state_dir(value: object) -> Path | str:
    if not (isinstance(value, str) and "://" in value):
        return _to_absolute_path(value)
    parts = urlsplit(value)
    if parts.scheme not in _BUCKET_SCHEMES or not parts.hostname:
        raise ValueError("it should be a folder, or a bucket's URL such as s3://bucket/prefix, gs://... or az://...")
    if parts.password or parts.query or parts.fragment:
        raise ValueError("its URL cannot hold a password or a query; give the store's settings in the environment")
    return value.rstrip("/")


def _check_preload(value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        raise ValueError("it should be a list of module names, such as ['xgboost', 'scipy.signal']")
    for name in value:
        if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
            raise ValueError(f"{name!r:.200} is not a module's name as an import statement spells it")
    return list(dict.fromkeys(value))


def _to_dict(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else value


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Megabytes = Annotated[float, Field(ge=16, allow_inf_nan=False)]
MemoryLimit = Annotated[Megabytes, BeforeValidator(resolve_memory)]
LateMemoryLimit = Annotated[
    float | Literal["auto"],
    GetPydanticSchema(lambda _, schema_of: schema_of(Megabytes)),
    WrapValidator(_keep_auto, json_schema_input_type=Megabytes | Literal["auto"]),
    PlainSerializer(lambda value: value if value == "auto" else float(value), return_type=float | Literal["auto"]),
]
"""This keeps "auto" for the machine where the kernel will run."""
Count = Annotated[int, Field(gt=0)]
OutputLimit = Annotated[int, Field(gt=0, le=100_000_000)]
Environment = Annotated[dict[str, str], BeforeValidator(_to_dict), AfterValidator(_check_environment)]
LateEnvironment = Annotated[Environment, no_startup_variables("so it belongs in the executor's env")]
Network = Annotated[bool | list[str], BeforeValidator(check_network)]
_Secret = Annotated[
    Secret,
    PlainValidator(_to_secret),
    PlainSerializer(secrets.to_json, when_used="json"),
    WithJsonSchema({"type": "object", "description": "It has a `value`, and may have `hosts` and `in_body`."}),
]
Secrets = Annotated[
    dict[Annotated[str, AfterValidator(_check_secret_name)], _Secret],
    BeforeValidator(_to_dict),
    Field(max_length=secrets.MAX_SECRETS),
]
OnAudit = Callable[[Any], object]
HostTools = Annotated[dict[str, Tool], PlainValidator(check_tools)]
AbsolutePath = Annotated[Path, BeforeValidator(_to_absolute_path)]
CheckpointName = Annotated[str, Field(min_length=1, max_length=200)]


class Arguments(BaseModel):
    """Keyword arguments whose faults are reported as `OptionError`."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def check(cls, /, **arguments: Any) -> Self:
        """Builds the model from a caller's arguments, which must have the exact types."""
        return cls._build(arguments)

    @classmethod
    def from_json(cls, arguments: dict[str, Any]) -> Self:
        """Builds the model from JSON data, in which a tuple is a list and a date is text."""
        return cls._build(arguments, strict=False)

    @classmethod
    def _build(cls, arguments: dict[str, Any], *, strict: bool | None = None) -> Self:
        try:
            return cls.model_validate(arguments, strict=strict)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def _refusal(cls, error: ValidationError) -> OptionError:
        return OptionError("; ".join(cls._explain(fault) for fault in error.errors()))

    @classmethod
    def _known_names(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def _explain(cls, fault: Any) -> str:
        name = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if fault["type"] == "extra_forbidden":
            similar = difflib.get_close_matches(name, cls._known_names(), n=1)
            advice = f"did you mean {similar[0]!r}?" if similar else f"the options are {', '.join(cls._known_names())}"
            return f"Unknown option {name!r}: {advice}"
        # The value is left out where it could be a secret or very large.
        shown = f"={fault['input']!r}" if isinstance(fault["input"], int | float) else ""
        return f"Invalid {'.'.join(map(str, fault['loc']))}{shown}: {reason}" if name else reason


class PublicArguments(Arguments):
    """Arguments that users build by calling the class."""

    def __init__(self, /, **arguments: Any) -> None:
        try:
            super().__init__(**arguments)
        except ValidationError as error:
            raise self._refusal(error) from None


class CellOptions(Arguments):
    """The options of one call. HTTP and Ray send whichever fields are here."""

    timeout: Seconds | None = None
    atomic: bool = False
    env: Environment | None = None
    table_rows: Annotated[int, Field(ge=0, lt=2**62)] = 0

    @classmethod
    def _known_names(cls) -> list[str]:
        return list(dict.fromkeys([*cls.model_fields, "input_files"]))


class Options(Arguments):
    """The options of every pool of kernels. What each means is in api/keywords.py."""

    timeout: Seconds = 60
    max_output: OutputLimit = 50_000
    max_memory: MemoryLimit | None = None
    env: Environment | None = None
    python: (
        Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, Path) else value)] | None
    ) = None
    kernel: str | None = None
    preload: Annotated[list[str], BeforeValidator(_check_preload)] | None = None
    max_sessions: Count = 1024
    idle_timeout: Seconds | None = 3600
    ttl: Seconds = 14 * 24 * 3600
    working_directory: AbsolutePath | None = None
    max_snapshot_memory: Megabytes | None = None
    max_undo_disk: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1024
    undo_depth: Annotated[int, Field(ge=0, le=100)] | None = None
    state_dir: Annotated[Path | str, BeforeValidator(_to_state_dir)] | None = None
    """Text is a bucket's URL."""
    tools: HostTools = Field(default_factory=dict)
    on_audit: OnAudit | None = None
    secrets: Secrets = Field(default_factory=dict)

    @property
    def state_folder(self) -> Path | None:
        """Returns the `state_dir` if it is a folder."""
        return self.state_dir if isinstance(self.state_dir, Path) else None

    @property
    def allowed_network(self) -> bool | list[str]:
        """Returns whether cells can reach the network, or the hosts that they can."""
        return True

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        secrets.require_reachable(self.secrets, self.allowed_network)
        for name in self.secrets.keys() & (self.env or {}).keys():
            raise ValueError(f"{name} is both in env and a secret, so give it only as a secret")
        return self
