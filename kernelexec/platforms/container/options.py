"""The options of a container, and `docker_config` in the SDK's own names."""

import contextlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kernelexec.kernel.limits.budget import MEGABYTE
from kernelexec.options import Megabytes, resolve_memory
from kernelexec.platforms.sandbox_options import ConfinedOptions

ENGINE_MEGABYTES = 160
"""The container's cap leaves this much beside `max_memory`, for the kernel's own processes and the data stack."""
OWN_KEYS = ("memory_limit", "cpu_limit")

_USUAL_MEMORY = 1024
_LEAST_MEMORY = 96 * MEGABYTE
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,500}")
_RESERVED = {
    "image": "use container_image",
    "working_dir": "use working_directory",
    "name": "each session has a container of its own",
    "network_disabled": "use network_mode='none'",
    "oom_kill_disable": "a session at its memory limit would hang",
    "pid_mode": "a kernel's processes have to end with its container",
    **dict.fromkeys(("command", "entrypoint"), "the container runs the kernel"),
    **dict.fromkeys(("detach", "stdin_open", "tty"), "the container's input and output carry the kernel's messages"),
    **dict.fromkeys(("auto_remove", "remove", "restart_policy"), "a container always ends with its session"),
}
_SAME_AS = {"max_memory": ("mem_limit",), "max_processes": ("pids_limit",), "network": ("network_mode", "network")}


def _check_image(name: str) -> str:
    if not _IMAGE.fullmatch(name := name.strip()) or ".." in name:
        raise ValueError("it should be an image's name or id, such as 'python:3.12-slim'")
    return name


def _to_bytes(key: str, size: object) -> int:
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise ValueError(f"{key}={size!r} should be a size such as '512m' or '2g'")
    count = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if count < _LEAST_MEMORY:
        raise ValueError(f"{key}={size!r} is {count:,} bytes, and a kernel needs at least '96m'")
    return count


def _to_cpu_quota(cores: object) -> dict[str, int]:
    with contextlib.suppress(ValueError):
        if 0.01 <= (count := float(str(cores))) <= 4096:
            return {"cpu_period": 100_000, "cpu_quota": round(count * 100_000)}
    raise ValueError(f"cpu_limit={cores!r} should be a number of cores from 0.01 up, such as '1' or '0.5'")


def _translate(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ValueError("it should be a dict, such as {'memory_limit': '512m'}")
    config = {key: value for key, value in (given or {}).items() if value is not None}
    for key in config.keys() & _RESERVED.keys():
        raise ValueError(f"{key} cannot be set: {_RESERVED[key]}")
    rivals = {"memory_limit": ("mem_limit",), "cpu_limit": ("nano_cpus", "cpu_quota", "cpu_period")}
    for own, keys in rivals.items():
        for key in keys:
            if own in config and key in config:
                raise ValueError(f"{own} and {key} set the same limit, so give only one")
    for key in config.keys() & {"memory_limit", "mem_limit"}:
        config["mem_limit"] = _to_bytes(key, config.pop(key))
    if "cpu_limit" in config:
        config |= _to_cpu_quota(config.pop("cpu_limit"))
    for key in config.keys() & {"network_mode", "network"}:
        if not (isinstance(config[key], str) and config[key].strip()):
            raise ValueError(f"{key}={config[key]!r} should be 'none', 'bridge', 'host' or a network's name")
        if config[key].strip().lower() in ("none", "bridge", "host"):
            config[key] = config[key].strip().lower()
    return config


class ContainerOptions(ConfinedOptions):
    container_image: Annotated[str, AfterValidator(_check_image)]
    docker_config: Annotated[dict[str, Any], BeforeValidator(_translate)] = Field(default_factory=dict)
    max_memory: Annotated[Megabytes, BeforeValidator(partial(resolve_memory, least=_USUAL_MEMORY))] | None = (
        _USUAL_MEMORY
    )

    @model_validator(mode="before")
    @classmethod
    def _agree_with_docker_config(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Copies the limits in `docker_config` to the options, so that those are right whichever way a limit was
        set.
        """
        for name, reason in (
            ("isolation", "the container is the isolation"),
            ("max_disk", "engines have no such limit"),
        ):
            if name in given:
                raise ValueError(f"{name} cannot be used with containers: {reason}")
        try:
            config = _translate(given.get("docker_config"))
        except ValueError:
            return given  # The field reports it.
        settled: dict[str, Any] = {}
        if "mem_limit" in config:
            settled["max_memory"] = None
        if mode := config.get("network") or config.get("network_mode"):
            settled["network"] = mode != "none"
        for name, keys in _SAME_AS.items():
            if name in given and config.keys() & keys and given[name] != settled.get(name):
                raise ValueError(f"{name} is also set in docker_config, so give only one of them")
        return given | settled

    @property
    def processor_quota(self) -> float | None:
        """Returns how many cores' time the container may use, if that is limited."""
        config = self.docker_config
        cores = config.get("nano_cpus", 0) / 1e9 or config.get("cpu_quota", 0) / (config.get("cpu_period") or 100_000)
        return cores if cores > 0 else None

    @property
    def usable_memory(self) -> float | None:
        """Returns the MB that are left for cells."""
        cap = (self.memory_cap or 0) / MEGABYTE
        return self.max_memory or max(cap - ENGINE_MEGABYTES, cap / 2) or None

    @property
    def memory_cap(self) -> int | None:
        """Returns the limit in bytes on all that is in the container."""
        if self.max_memory:
            return int((self.max_memory + ENGINE_MEGABYTES) * MEGABYTE)
        return self.docker_config.get("mem_limit")
