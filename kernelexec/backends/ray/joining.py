"""Making this process a driver of a cluster that already runs."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import threading
from concurrent.futures import Future

import ray

from kernelexec.backends.ray.messages import START_SECONDS
from kernelexec.backends.ray.options import AUTO, split_address
from kernelexec.errors import KernelError, OptionError

# How any HTTP/2 client opens a connection: the preface, then an empty SETTINGS frame.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS = 4

_joining = threading.Lock()


async def join(address: str | None, seconds: float) -> None:
    """In a thread that may be left behind, since nothing stops `ray.init` once it has begun."""
    joined: Future[None] = Future()
    joined.set_running_or_notify_cancel()

    def work() -> None:
        try:
            _join(address, seconds)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=work, name="kernelexec-ray", daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(joined), seconds + START_SECONDS)
    except TimeoutError:
        raise _unreachable(address, f"it did not take this driver within {START_SECONDS} s") from None


def require_joined() -> None:
    """Goes before each use of Ray, which would otherwise start a cluster of its own."""
    if not ray.is_initialized():
        raise KernelError("This process has left its Ray cluster: ray.shutdown() was called")


def _join(address: str | None, seconds: float) -> None:
    if address is None:
        require_joined()
        return
    if address != AUTO and not ray.is_initialized():
        _probe(address, seconds)
    with _joining:
        if not ray.is_initialized():
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                raise _unreachable(address, str(error)) from error
        elif address != AUTO and not _is_same(address, current := ray.get_runtime_context().gcs_address):
            raise OptionError(f"This process is a driver of the Ray cluster at {current}, so it cannot use {address}")


def _probe(address: str, seconds: float) -> None:
    """Given a wrong address, Ray itself tries for many minutes, and may then end the process."""
    try:
        with socket.create_connection(split_address(address), seconds) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_GREETING)
            header = connection.makefile("rb").read(4)
    except TimeoutError:
        raise _unreachable(address, f"it did not answer within cluster_timeout={seconds:g} s") from None
    except OSError as error:
        raise _unreachable(address, error.strerror or str(error)) from error
    if header[3:] != bytes([_SETTINGS]):
        raise _unreachable(address, "what listens there is not a Ray head")


def _is_same(given: str, current: str) -> bool:
    (host, port), (current_host, current_port) = split_address(given), split_address(current)
    addresses = {host}
    with contextlib.suppress(OSError):
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, port)}
        # Ray puts the machine's own address in the place of loopback.
        if any(ipaddress.ip_address(each).is_loopback for each in addresses):
            addresses.add(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    return port == current_port and current_host in addresses | {host}


def _unreachable(address: str | None, reason: str) -> KernelError:
    return KernelError(f"The Ray cluster at {address} cannot be reached: {reason}")
