"""Runs the service on uvicorn until it is told to stop."""

import asyncio
import socket
import sys

import uvicorn

from kernelexec.servers.http.app import Application
from kernelexec.servers.http.service import Service


def serve(service: Service, host: str, port: int) -> None:
    listener = socket.create_server((host, port))
    print(f"Listening on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    config = uvicorn.Config(Application(service), lifespan="off", ws="none", log_level="warning", interface="asgi3")

    async def main() -> None:
        expiry = asyncio.create_task(service.end_expired_leases())
        await uvicorn.Server(config).serve([listener])
        expiry.cancel()

    asyncio.run(main())
