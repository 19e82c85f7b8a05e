"""What the writer and the reader agree on."""

from __future__ import annotations

import sys

from kernelexec_kernel.wire import Message

MAGIC = b"kernelexec namespace "
HEADER = MAGIC + b"1\n"
PREAMBLE = b"\x80\x05Pnamespace\n\x94."  # PROTO 5, PERSID, MEMOIZE, STOP
PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"

_MOST_REPORTED = 1_000
_LONGEST_TEXT = 200


def explain(error: BaseException) -> str:
    try:
        return (str(error) or type(error).__name__)[:_LONGEST_TEXT]
    except Exception:
        return type(error).__name__


def report(unsaved: dict[str, str]) -> Message:
    listed = list(unsaved.items())[:_MOST_REPORTED]
    return {"unsaved": [{"name": name[:_LONGEST_TEXT], "reason": why[:_LONGEST_TEXT]} for name, why in listed]}
