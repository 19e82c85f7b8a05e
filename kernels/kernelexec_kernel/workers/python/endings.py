"""The ways in which a Python cell ends early, as the fields of its reply."""

from __future__ import annotations

import subprocess
from typing import NoReturn

from IPython.core.error import UsageError

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import advice, notices, tracebacks
from kernelexec_kernel.workers.requests import command_failure, failure


def exit_cell(code: object = None) -> NoReturn:
    """Ends the cell. The session goes on."""
    raise SystemExit(code)


def after_error(error: BaseException) -> Message:
    """Returns the reply's fields for an error, which are empty for an exit that means success."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return failure("SystemExit", str(int(error.code)), exit_code=int(error.code)) if error.code else {}
        return failure("SystemExit", str(error.code))
    # A failed `%%bash` is a failed shell command, not a bug in the cell.
    if isinstance(error, subprocess.CalledProcessError) and isinstance(error.cmd, bytes):
        return command_failure(error.returncode)
    if isinstance(error, UsageError):
        return failure("UsageError", str(error))
    if match := advice.near_match(error):
        notices.add(match)
    described = tracebacks.describe(error)
    described["traceback"] = "\n".join(filter(None, (described["traceback"], advice.way_around(error))))
    return {"exit_code": 1, "error": described}
