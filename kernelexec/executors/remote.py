"""Code that runs on a `kernelexec serve`."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from kernelexec.errors import OptionError
from kernelexec.executors.managed import ManagedExecutor
from kernelexec.services.remote import RemoteService
from kernelexec.services.remote.options import Address
from kernelexec.tool_definition import ToolDefinition

if TYPE_CHECKING:
    from kernelexec.services.remote.pool import RemotePool


class RemoteCodeExecutor(ManagedExecutor):
    """Runs sessions on the server at `url`. The token defaults to the environment variable KERNELEXEC_TOKEN.

    Closing it leaves named sessions on the server until their `ttl`. It connects on its first call.
    """

    def __init__(self, url: str, token: str | None = None, **options: Any) -> None:
        if token is None and not (token := os.environ.get("KERNELEXEC_TOKEN")):
            raise OptionError("A server needs a token: pass token=, or set KERNELEXEC_TOKEN")
        super().__init__(RemoteService(Address.check(url=url, token=token)), **options)

    def tool_definition(self, languages: str | Iterable[str] | None = None, **details: Any) -> ToolDefinition:
        pool = cast("RemotePool", self.manager._handle.pool)
        server = pool.server_info()
        timeout = pool.options.timeout or server.limits.timeout
        limits = {"timeout": timeout, "max_memory": server.limits.max_memory, "network": server.network}
        return super().tool_definition(languages, **limits | details)
