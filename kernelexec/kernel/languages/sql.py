"""SQL, on DuckDB in the kernels' own Python."""

import functools
import importlib.util
import subprocess
import sys

from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages.language import Language, Machine

SQL = "sql"
_PROBE = "import importlib.util, sys; sys.exit(importlib.util.find_spec('duckdb') is None)"
_PROBE_SECONDS = 20


def find(machine: Machine) -> Language:
    if not _has_duckdb(machine):
        raise UnsupportedLanguageError(f"SQL needs DuckDB. Install it with: {machine.python} -m pip install duckdb")
    return LANGUAGE


def _has_duckdb(machine: Machine) -> bool:
    if machine.python == sys.executable:
        return importlib.util.find_spec("duckdb") is not None
    run = functools.partial(subprocess.run, env=machine.env, capture_output=True, timeout=_PROBE_SECONDS)
    try:
        return run([machine.python, "-c", _PROBE], cwd="/").returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _is_frame(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


LANGUAGE = Language(SQL, "sql", holds=_is_frame, can_save=True)
