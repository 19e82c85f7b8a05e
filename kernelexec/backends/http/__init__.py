"""A client of `kernelexec serve`."""

from kernelexec.backends.base import PoolBackend
from kernelexec.backends.http.options import Address, RemoteOptions
from kernelexec.backends.service import Service
from kernelexec.extras import requiring
from kernelexec.options import Arguments


class RemoteService(Service):
    _options = RemoteOptions

    def __init__(self, address: Address) -> None:
        self._address = address

    def _open_pool(self, options: Arguments) -> PoolBackend:
        with requiring("remote", "httpx"):
            from kernelexec.backends.http.client import HttpPool

        assert isinstance(options, RemoteOptions)
        return HttpPool(self._address, options)
