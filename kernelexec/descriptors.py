"""Keeps this process from running out of file descriptors as sessions and connections grow."""

import contextlib
import os
import resource

_RESERVE = 256


def raise_descriptor_limit() -> None:
    """Doubles the soft limit when it is nearly used up. Not sooner, since the host's other children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft not in (hard, resource.RLIM_INFINITY) and _lowest_free(otherwise=soft) + _RESERVE > soft:
        wanted = 2 * max(soft, _RESERVE)
        with contextlib.suppress(OSError, ValueError):  # Some systems have a lower ceiling than they state.
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
            )


def _lowest_free(otherwise: int) -> int:
    try:
        descriptor = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return otherwise
    os.close(descriptor)
    return descriptor
