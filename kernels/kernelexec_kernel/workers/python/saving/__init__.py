"""A session's namespace, to a file and back. Also used inside a stock ipykernel.

Every later release must load format version 1:

1. The line `kernelexec namespace 1`.
2. Pickles of protocol 5 that share one memo. The first is `layout.PREAMBLE`, which makes memo entry 0 the
   live namespace. One for each entry of the index's `names` follows. A name in angle brackets is a key of
   `process.SETTINGS`; the others are variables.
3. The index, in JSON: `python` (major and minor version), `names`, `unsaved` and `process` (see `process.describe`).
4. The index's length in 8 bytes, then the CRC-32 of all that precedes it in 4, both big-endian.

The pickles name functions of cloudpickle and of `rebuild`, and nothing else of ours.
"""

from kernelexec_kernel.workers.python.saving.process import remember_start
from kernelexec_kernel.workers.python.saving.reading import load
from kernelexec_kernel.workers.python.saving.writing import save

__all__ = ["HANDLERS", "load", "remember_start", "save"]

HANDLERS = {"save": save, "load": load}
