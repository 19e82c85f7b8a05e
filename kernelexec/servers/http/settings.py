"""What the service tells clients of its executor, whichever kind that is."""

from dataclasses import dataclass, fields
from typing import Self

from kernelexec.backends.base import PoolBackend
from kernelexec.backends.local.pool import Pool


@dataclass(frozen=True)
class Settings:
    """None is no limit, or one that the executor does not state."""

    timeout: float | None = None
    max_output: int | None = None
    max_memory: float | None = None
    max_sessions: int | None = None
    idle_timeout: float | None = None
    ttl: float | None = None
    undo_depth: int | None = None
    network: bool = True
    durable: bool = False
    shared_workspace: bool = False

    @classmethod
    def of(cls, pool: PoolBackend) -> Self:
        options = dict(pool.options)
        known = {field.name: options[field.name] for field in fields(cls) if field.name in options}
        known["durable"] = options.get("state_dir") is not None
        known["shared_workspace"] = options.get("working_directory") is not None
        if isinstance(pool, Pool):
            known["undo_depth"] = pool.supply.undo_depth
        else:
            known["max_sessions"] = None  # It bounds one machine, and the executor may have many.
        return cls(**known)
