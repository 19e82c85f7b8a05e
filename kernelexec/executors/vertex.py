"""Untrusted code, in Google's hosted sandboxes."""

from typing import Any

from kernelexec.executors.managed import ManagedExecutor
from kernelexec.services.vendors.vertex import VertexService


class VertexAiCodeExecutor(ManagedExecutor):
    """Runs each session in its own Agent Engine sandbox, under one engine that is made on first use.

    `credentials` and `http_options` go to Google's client, which otherwise uses the default credentials.
    """

    def __init__(
        self,
        project_id: str,
        location: str = "us-central1",
        *,
        credentials: Any = None,
        http_options: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(VertexService(project_id, location, credentials, http_options), **options)
