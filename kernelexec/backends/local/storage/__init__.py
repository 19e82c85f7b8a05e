"""Sessions on disk. Plain blocking code; docs/state.md describes the format."""

from kernelexec.backends.local.storage.saved import SavedSession
from kernelexec.backends.local.storage.store import Store

__all__ = ["SavedSession", "Store"]
