"""The environment variables that tell libraries and programs a session's limits, since each sees the whole machine."""

import math
import os

_MEGABYTES_PER_JOB = 256
# OpenBLAS, MKL, Arrow, NumExpr and PyTorch follow the first. Python follows the last from 3.13 on.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "PYTHON_CPU_COUNT")


def for_cores(quota: float | None) -> dict[str, str]:
    """Returns those for a quota of processor time, in cores. They are read when a template starts."""
    if quota is None or math.ceil(quota) >= (os.cpu_count() or 1):
        return {}
    return dict.fromkeys(_THREAD_COUNTS, str(math.ceil(quota)))


def for_memory(max_memory: float | None, quota: float | None) -> dict[str, str]:
    """Returns those for a limit in MB. Without them, a runtime lets garbage pile up until it is killed."""
    if not max_memory:
        return {}
    jobs = min(max_memory // _MEGABYTES_PER_JOB, math.ceil(quota) if quota else os.cpu_count() or 1)
    return {
        **dict.fromkeys(("LOKY_MAX_CPU_COUNT", "DASK_NUM_WORKERS"), str(max(1, int(jobs)))),
        "JAVA_TOOL_OPTIONS": f"-XX:MaxRAM={max_memory:.0f}m -XX:MaxRAMPercentage=60",
        "NODE_OPTIONS": f"--max-old-space-size={max_memory:.0f}",
        "R_MAX_VSIZE": f"{max(128, max_memory * 0.8):.0f}M",
    }
