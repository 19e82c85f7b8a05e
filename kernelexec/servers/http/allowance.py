"""Holds a client's requests to what the operator allows."""

import json
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kernelexec.errors import LimitError, OptionError, PathError
from kernelexec.network.rules import AllowList
from kernelexec.operations import Operation, files, jobs, processes, state
from kernelexec.options import resolve_memory
from kernelexec.platforms.folders import Layout
from kernelexec.platforms.sandbox_options import KeptOptions, Mount, SessionOptions, Share
from kernelexec.remote.http.protocol import NO_HOST_PATHS
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.tokens import scoped_session_id
from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from kernelexec.state.writing import write_file
from kernelexec.workspace import names

logger = logging.getLogger("kernelexec")


class Allowance:
    """The limits on what a client asks for, and the folders that it may mount by name."""

    def __init__(
        self, capacity: Capacity, max_memory: float | None, network: bool | list[str], shares: Mapping[str, Mount]
    ) -> None:
        self.max_memory = capacity.max_session_memory or max_memory
        self.shares = shares
        self._capacity = capacity
        self._network = network

    def check(self, operation: Operation[Any]) -> Operation[Any]:
        """Returns an operation as the executor takes it, or raises if it is not allowed."""
        match operation:
            case state.Configure(options=options):
                return operation.model_copy(update={"options": self.check_options(options)})
            case jobs.Submit() | processes.StartCommand():
                self.check_timeouts(operation.timeout, operation.default_timeout)
                self.check_files(getattr(operation, "input_files", {}))
            case files.WriteFile():
                self.check_size(operation.path, len(operation.content))
            case files.UploadPart():
                self.check_size(operation.path, max(operation.size or 0, operation.start + len(operation.content)))
            case files.ReadPart():
                self.check_size(operation.path, operation.size)
        return operation

    def check_timeouts(self, *timeouts: float | None) -> None:
        limit = self._capacity.max_timeout
        for timeout in filter(None, timeouts):
            if timeout > limit:
                raise OptionError(f"Invalid timeout={timeout:g}: this server allows up to {limit:g} s")

    def check_files(self, files: Mapping[str, bytes | str]) -> None:
        for path, content in files.items():
            self.check_size(path, len(content))

    def check_size(self, path: str, size: int) -> None:
        if size > (limit := self._capacity.max_transfer) * 2**20:
            raise LimitError(
                f"The file {names.quote(path)} is over this server's limit of {limit:g} MB (--max-transfer)."
            )

    def narrow_saved_sessions(self, state_dir: Path, scopes: Collection[str]) -> None:
        """Takes from saved sessions whatever an earlier server allowed them, and this one does not."""
        prefixes = tuple(scoped_session_id(scope, "") for scope in scopes)
        for folder, manifest in Store(state_dir).survey().items():
            # A session whose manifest is damaged can be restarted, and would then have its options.
            if not isinstance(manifest, Manifest) or manifest.session_id.startswith(prefixes):
                self.narrow_saved_options(Layout(folder, None).options)

    def narrow_saved_options(self, file: Path) -> None:
        try:
            saved = KeptOptions.model_validate(json.loads(file.read_bytes()))
        except (FileNotFoundError, ValueError):  # The session has none, or cannot be opened with these.
            return
        if (narrowed := self._narrow(saved)) != saved:
            write_file(file, json.dumps(narrowed.model_dump(exclude={"secrets"}), default=str).encode(), sync=True)
            taken = ", ".join(name for name, value in saved if value != getattr(narrowed, name))
            logger.warning("A saved session's options were cut to what this server allows: %s", taken)

    def _narrow(self, saved: KeptOptions) -> KeptOptions:
        allowed = {
            "mounts": saved.mounts and list(filter(self._is_shared, saved.mounts)),
            "network": self._allowed_part(saved.network),
            "timeout": saved.timeout and min(saved.timeout, self._capacity.max_timeout),
            "max_memory": self._allowed_memory(saved.max_memory),
        }
        return saved.model_copy(update=allowed)

    def _allowed_memory(self, wanted: float | str | None) -> float | str | None:
        return self.max_memory if wanted and self.max_memory and resolve_memory(wanted) > self.max_memory else wanted

    def _is_shared(self, mount: Mount | Share) -> bool:
        offers = (each for each in self.shares.values() if each.writable or not mount.writable)
        return isinstance(mount, Mount) and any(mount.path.is_relative_to(each.path) for each in offers)

    def _allowed_part(self, wanted: bool | list[str] | None) -> bool | list[str] | None:
        if not wanted or self._network is True:
            return wanted
        if wanted is True:
            return self._network
        allowed = AllowList(self._network or ())
        return [str(rule) for rule in AllowList(wanted).rules if allowed.covers(rule)] or False

    def check_options(self, options: SessionOptions) -> SessionOptions:
        self.check_timeouts(options.timeout)
        self._check_network(options.network)
        memory = self._allowed_memory(options.max_memory)
        if options.max_memory not in (memory, "auto"):
            allowed = f"this server allows up to {self.max_memory:g} MB (--max-session-memory)"
            raise OptionError(f"Invalid max_memory={options.max_memory:g}: {allowed}")
        mounts = options.mounts and list(map(self._resolve, options.mounts))
        return options.model_copy(update={"mounts": mounts, "max_memory": memory})

    def _check_network(self, wanted: bool | list[str] | None) -> None:
        if wanted and (allowed := self._allowed_part(wanted)) != wanted:
            kept = allowed if isinstance(allowed, list) else []
            beyond = ["all"] if wanted is True else [host for host in wanted if host not in kept]
            offered = ", ".join(self._network) if isinstance(self._network, list) else "no network"
            raise OptionError(
                f"Invalid network: {', '.join(beyond):.500} is beyond what this server allows, which is {offered}"
            )

    def _resolve(self, wanted: Mount | Share) -> Mount:
        if isinstance(wanted, Mount):
            raise OptionError(NO_HOST_PATHS)
        if (offered := self.shares.get(wanted.name)) is None:
            raise OptionError(
                f"This server has no share {wanted.name!r:.200}. It has: {', '.join(self.shares) or 'none'}."
            )
        if wanted.writable and not offered.writable:
            raise OptionError(f"The share {wanted.name!r} is read-only")
        try:
            path = offered.path.joinpath(*names.split(wanted.folder or ".", may_be_directory=True))
        except PathError:
            path = None
        # A cell may have made a link in a writable share. The kernel's launch checks again, where no race is possible.
        if not (path and os.path.exists(path) and path.resolve() == path):
            raise OptionError(
                f"The share {wanted.name!r} has no folder {wanted.folder!r:.200}. Links are not followed."
            )
        return Mount(path=path, writable=wanted.writable, target=wanted.target)
