"""Sessions on disk. Plain blocking code; docs/state.md describes the format."""

from kernelexec.storage.saved import SavedSession
from kernelexec.storage.store import Store

__all__ = ["SavedSession", "Store"]
