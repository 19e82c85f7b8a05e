"""Untrusted code, in E2B's hosted sandboxes."""

from typing import Any

from kernelexec.executors.managed import ManagedExecutor
from kernelexec.services.vendors.e2b import E2BService


class E2BCodeExecutor(ManagedExecutor):
    """Runs each session in its own E2B sandbox.

    The key and the URLs default to E2B_API_KEY, E2B_API_URL and E2B_SANDBOX_URL. With no URLs, it uses E2B's service.
    """

    def __init__(
        self, api_key: str | None = None, *, api_url: str | None = None, sandbox_url: str | None = None, **options: Any
    ) -> None:
        super().__init__(E2BService(api_key, api_url, sandbox_url), **options)
