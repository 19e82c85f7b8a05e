"""A client of `kernelexec serve`."""

from kernelexec.backend.interface import PoolBackend
from kernelexec.backend.service import Service
from kernelexec.extras import requiring
from kernelexec.options import Arguments
from kernelexec.services.remote.options import Address, RemoteOptions


class RemoteService(Service):
    _options = RemoteOptions

    def __init__(self, address: Address) -> None:
        self._address = address

    def _open_pool(self, options: Arguments) -> PoolBackend:
        with requiring("remote", "httpx"):
            from kernelexec.services.remote.pool import RemotePool

        assert isinstance(options, RemoteOptions)
        return RemotePool(self._address, options)
