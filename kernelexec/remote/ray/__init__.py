"""Sessions across a Ray cluster.

In the driver, `client` sends each call through `routing`, over the connection that `cluster` keeps.
On the head node, the `directory` actor gives each session one host, and keeps a `registry` of them.
On each node, a `host` actor serves calls with `handlers`, and runs its `hosted` sessions in an ordinary local pool.
"""

from kernelexec.backends.base import PoolBackend
from kernelexec.extras import requiring
from kernelexec.options import Arguments
from kernelexec.remote.ray.options import RayOptions, choose_address
from kernelexec.remote.service import Service


class RayService(Service):
    _options = RayOptions

    def __init__(self, address: str | None) -> None:
        self._address = address

    def _open_pool(self, options: Arguments) -> PoolBackend:
        address = choose_address(self._address)
        with requiring("ray", "ray"):
            from kernelexec.remote.ray.client import RayPool

        assert isinstance(options, RayOptions)
        return RayPool(address, options)
