"""How content is cut into chunks and named. A saver and the host's store have to agree on this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

CHUNK_BYTES = 4 * 2**20
SMALL_BYTES = 64 * 2**10
"""Less than this is not worth a file, or a cut, of its own."""
DIGEST_BYTES = 20


def digest(buffers: Iterable[Any]) -> str:
    """Returns the name of the chunk that these buffers make up."""
    from blake3 import blake3  # A kernel's own interpreter may lack it.

    hasher = blake3()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest(DIGEST_BYTES)
