"""Lets Jupyter clients attach to a live session."""

import json
import os
import secrets
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self

from kernelexec.api.blocking.sessions import Session
from kernelexec.api.sessions import AsyncSession
from kernelexec.errors import OptionError, UnsupportedError
from kernelexec.jupyter.channels import SOCKET_TYPES
from kernelexec.jupyter.gateway import JupyterGateway
from kernelexec.session.pool import Pool

# A socket's whole path has to fit in about 100 bytes.
_LONGEST_TEMP_PATH = 60


class JupyterServer:
    """Serves a session until closed: `jupyter console --existing CONNECTION_FILE` attaches to it.

    Attached cells share the session's variables, queue, limits and sandbox. Clients cannot end the session.
    """

    def __init__(self, session: Session | AsyncSession) -> None:
        if not isinstance(session, Session | AsyncSession):
            raise OptionError(f"Invalid session: it should be a Session, not {type(session).__name__}")
        session._handle.owner.require_open()
        if not isinstance(session._handle.owner.pool, Pool):
            raise UnsupportedError("A Jupyter client can attach only to a session whose kernel this process started")
        temp = tempfile.gettempdir()
        parent = temp if len(os.fsencode(temp)) <= _LONGEST_TEMP_PATH else "/tmp"
        folder = Path(tempfile.mkdtemp(prefix="jupyter-kernelexec-", dir=parent))
        connection = {
            "transport": "ipc",
            "ip": str(folder / "socket"),
            "key": secrets.token_hex(32),
            "signature_scheme": "hmac-sha256",
            "kernel_name": "kernelexec",
            **{f"{name}_port": port for port, name in enumerate(SOCKET_TYPES, start=1)},
        }
        self.connection_file: Path = folder / "kernel.json"
        try:
            self.connection_file.touch(mode=0o600)
            self.connection_file.write_text(json.dumps(connection, indent=2))
            gateway = JupyterGateway(session._handle, connection)
        except BaseException:
            shutil.rmtree(folder)
            raise
        # Tied to the gateway, which its thread keeps alive: serving lasts until `close` or exit.
        self._close = weakref.finalize(gateway, _close, gateway, folder, os.getpid())

    def close(self) -> None:
        """Stops serving, and interrupts an attached client's cell. The session goes on."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(gateway: JupyterGateway, folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's server alone.
        gateway.close()
        shutil.rmtree(folder, ignore_errors=True)
