"""One session's own options, and what follows from them and the executor's."""

import json
from pathlib import Path

from kernelexec.background import offload
from kernelexec.errors import OptionError, StateError
from kernelexec.network.secrets import Scrubber, Secret
from kernelexec.options import Options
from kernelexec.platforms.base import Provisioner
from kernelexec.platforms.folders import Layout
from kernelexec.platforms.sandbox_options import KeptOptions, SessionOptions
from kernelexec.session.files import SessionFiles
from kernelexec.session.link import PoolLink
from kernelexec.state.writing import explained, write_file


class SessionSettings:
    """Reads, checks and saves a session's options."""

    def __init__(self, link: PoolLink, options: Options, provisioner: Provisioner, files: SessionFiles) -> None:
        """Reads the saved options. `options` and `provisioner` are the executor's."""
        self._link = link
        self._options = options
        self._executors_provisioner = provisioner
        self._provisioner: Provisioner | None = None
        self._files = files
        self._saved = _read_options(files.layout.options)

    @property
    def session_options(self) -> KeptOptions:
        """Returns the options with the secrets as they are now, since a fork's change with its parent's."""
        held = self._link.secrets.get(self._link.session_id) or {}
        secrets = {name: held[name] for name in self._saved.secret_names if name in held}
        return self._saved.model_copy(update={"secrets": secrets or None})

    @property
    def provisioner(self) -> Provisioner:
        """Returns the provisioner for the session's own options. Raises if those of a saved session no longer hold."""
        if self._provisioner is None:
            directory = self._files.layout.directory
            self._provisioner = self._executors_provisioner.for_session(self._saved, directory)
            self._files.use_aliases(self._provisioner.workspace_aliases(directory))
        return self._provisioner

    @property
    def missing_secrets(self) -> list[str]:
        """Returns the names of the secrets whose values were not saved, or were taken from a fork's parent."""
        held = self._link.secrets.get(self._link.session_id) or {}
        return [name for name in self._saved.secret_names if name not in held]

    @property
    def secrets(self) -> dict[str, Secret]:
        """Returns the secrets that go into requests. The executor's is never used in place of a missing one."""
        secrets = {**self._options.secrets, **(self.session_options.secrets or {})}
        return {name: secret for name, secret in secrets.items() if name not in self.missing_secrets}

    @property
    def scrubber(self) -> Scrubber:
        return self._link.secrets.scrubber(self._link.session_id)

    def timeout(self, default: float | None = None) -> float:
        """Returns the timeout of a call that gives none. `default` is its client's."""
        return self._saved.timeout or default or self._options.timeout

    def has(self, options: SessionOptions) -> bool:
        """Tells whether these options would change nothing."""
        has_secrets = options.secrets is None or options.secrets == self._link.secrets.get(self._link.session_id)
        return has_secrets and self._saved.updated(options).model_copy(update={"secrets": None}) == self._saved

    async def update(self, options: SessionOptions, *, keeps_kernel: bool, sync: bool) -> None:
        """Takes and saves options. With `keeps_kernel`, those that only a new kernel can take are refused."""
        layout, wanted = self._files.layout, self.session_options.updated(options)
        old, new = self.session_options.of_kernel, wanted.of_kernel
        changed = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
        await offload(self._executors_provisioner.for_session, wanted, layout.directory)
        if changed and keeps_kernel:
            raise OptionError(
                f"Session {self._link.session_id!r} has a running kernel, whose {' and '.join(changed)} cannot change. "
                "With the new options, call hibernate() to keep its variables, or restart() to clear them."
            )
        content = json.dumps(wanted.model_dump(exclude={"secrets"}), default=str).encode()
        await offload(write_file, layout.options, content, sync=sync)
        self._saved, self._provisioner = wanted.model_copy(update={"secrets": None}), None
        self._link.secrets.replace(self._link.session_id, options.secrets)


def read_saved_options(layout: Layout) -> str | None:
    """Returns the content of a session's file of options, for a copy of the session."""
    with explained("The session's options cannot be read"):
        return layout.options.read_text() if layout.options.exists() else None


def _read_options(path: Path) -> KeptOptions:
    try:
        return KeptOptions.model_validate(json.loads(path.read_bytes())) if path.exists() else KeptOptions()
    except (OSError, ValueError) as error:
        raise StateError(
            f"The session's options in {path} cannot be read. Delete that file to go on without them."
        ) from error
