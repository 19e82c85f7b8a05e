"""Where a run's code works: in the folder that was named, or else in one that has none of the user's secrets."""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelexec.cli import flags
from kernelexec.cli.private_files import has_private_files
from kernelexec.cli.stand_in import StandIn
from kernelexec.errors import OptionError
from kernelexec.platforms.exposure import host_code_in, original_of
from kernelexec.platforms.isolation import choose_isolation
from kernelexec.state.store import Store


@dataclass(frozen=True)
class Workplace:
    folder: Path
    """This is where the user finds the code's files."""
    options: dict[str, Path | None]
    """These are for the executor."""
    stand_in: StandIn | None = None


@contextlib.contextmanager
def open_workplace(arguments: argparse.Namespace) -> Iterator[Workplace]:
    """Yields where the code will run. A saved session stays where it began."""
    given: Path | None = arguments.working_directory
    folder, store = given or Path(), None
    if arguments.session is not None:
        store = flags.open_store(arguments)
        saved = store.folder(arguments.session)
        if (manifest := flags.read_manifest(saved)) and manifest.expires >= time.time():
            folder = original_of(Path(manifest.working_directory or saved / "workspace"))
            if given and given.resolve() != folder.resolve():
                raise OptionError(f"Session {arguments.session!r} works in {folder}, and cannot move to {given}")
            if manifest.working_directory is None:
                yield Workplace(folder, {"working_directory": None, "state_dir": store.path})
                return
            _move_session(store, arguments.session, folder)  # A run that was killed has left it in a stand-in.
    elif "state_dir" in arguments:
        raise OptionError("--state-dir needs --session")
    options = {"working_directory": folder, "state_dir": store.path if store else None}
    if given or arguments.executor == "local" or not has_private_files(folder):
        yield Workplace(folder, options)
        return
    # The code can change the real folder's files, so whatever would rule it out as a working directory still does.
    flags.open_executor(arguments, mounts=None, **options).close()
    real = folder.resolve()
    # A session's variables may hold paths, so its stand-in always has the same name.
    name = store.folder(arguments.session).name[:16] if store else os.urandom(8).hex()
    host_code = host_code_in(real, filter(None, [arguments.python]))
    with StandIn(real, name, host_code, [mount.path for mount in arguments.mounts or ()]) as stand_in:
        if arguments.executor != "builtin" or choose_isolation(arguments.isolation or "auto") != "namespaces":
            stand_in.link_mounts()
        _move_session(store, arguments.session, stand_in.path)
        try:
            yield Workplace(folder, options | {"working_directory": stand_in.path}, stand_in)
        finally:
            _move_session(store, arguments.session, real)


def _move_session(store: Store | None, session_id: str, directory: Path) -> None:
    """Sets a saved session's working directory, if there is such a session. Raises if it is in use."""
    if store and flags.read_manifest(store.folder(session_id)):
        with contextlib.closing(store.claim(session_id)) as saved:
            manifest = saved.read_manifest()
            if manifest and manifest.working_directory not in (None, str(directory)):
                saved.commit(manifest.model_copy(update={"working_directory": str(directory)}))
