"""A client of `kernelexec serve`."""

from kernelexec.backends.base import PoolBackend
from kernelexec.extras import requiring
from kernelexec.options import Arguments
from kernelexec.remote.http.options import Address, RemoteOptions
from kernelexec.remote.service import Service


class RemoteService(Service):
    _options = RemoteOptions

    def __init__(self, address: Address) -> None:
        self._address = address

    def _open_pool(self, options: Arguments) -> PoolBackend:
        with requiring("remote", "httpx"):
            from kernelexec.remote.http.client import HttpPool

        assert isinstance(options, RemoteOptions)
        return HttpPool(self._address, options)
