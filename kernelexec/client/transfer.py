"""Values into and out of a kernel, as files in its exchange folder."""

import contextlib
import secrets
from collections.abc import AsyncIterator

from kernelexec.background import offload
from kernelexec.client.kernel import Kernel
from kernelexec.errors import VariableError, WorkspaceError
from kernelexec_kernel import values


class Parcel:
    """A file that both sides can reach, for the length of one request."""

    def __init__(self, kernel: Kernel) -> None:
        self._folder = kernel.exchange
        self._name = secrets.token_hex(8)
        self.path_inside = f"{kernel.exchange_inside}/{self._name}"

    def pack(self, name: str, value: object) -> None:
        try:
            with self._folder.create(self._name) as file:
                values.dump(value, file, allow_pickle=True)
        except (values.EncodeError, WorkspaceError, OSError) as error:
            raise VariableError(f"The value of {name!r} cannot be sent: {error}") from error

    def unpack(self, name: str, *, allow_pickle: bool) -> object:
        try:
            with self._folder.open_read(self._name) as file:
                return values.load(file, allow_pickle=allow_pickle)
        except (values.DecodeError, WorkspaceError, OSError) as error:
            raise VariableError(f"The value of {name!r} cannot be read: {error}") from error

    def discard(self) -> None:
        with contextlib.suppress(WorkspaceError):
            self._folder.remove(self._name)


@contextlib.asynccontextmanager
async def parcel(kernel: Kernel) -> AsyncIterator[Parcel]:
    opened = Parcel(kernel)
    try:
        yield opened
    finally:
        await offload(opened.discard)
