"""Sessions across a Ray cluster.

In the driver:  pool -> session -> route -> cluster (the connection) -> link (one to each host)
On the head:    directory, which gives each session one host, and starts hosts through nodes
On each node:   host, which runs the ordinary engine -> tenants, calls, operations
"""

from kernelexec.backend.interface import PoolBackend
from kernelexec.backend.service import Service
from kernelexec.extras import requiring
from kernelexec.options import Arguments
from kernelexec.services.ray.options import RayOptions, choose_address


class RayService(Service):
    _options = RayOptions

    def __init__(self, address: str | None) -> None:
        self._address = address

    def _open_pool(self, options: Arguments) -> PoolBackend:
        address = choose_address(self._address)
        with requiring("ray", "ray"):
            from kernelexec.services.ray.pool import RayPool

        assert isinstance(options, RayOptions)
        return RayPool(address, options)
