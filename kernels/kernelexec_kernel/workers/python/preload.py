"""What the template does once so that no Python worker has to."""

from __future__ import annotations

import functools
import importlib
import io
from collections.abc import Callable

from IPython.core.formatters import format_display_data

from kernelexec_kernel.workers.python.compat import (
    charts,
    duckdb_connections,
    plain_text,
    pools,
    standard_library,
    tables,
)
from kernelexec_kernel.workers.python.shell import get_shell

# In small steps, since a session that arrives meanwhile waits for the current one.
_MODULES = (
    "numpy",
    "numpy.random",
    "pyarrow",
    "pandas",
    "matplotlib",
    "matplotlib.figure",
    "matplotlib.pyplot",
    "cloudpickle",
)


def prepare() -> list[Callable[[], object]]:
    charts.install(get_shell())
    for patch in (standard_library, duckdb_connections, pools, tables, plain_text):
        patch.install()
    return [*(functools.partial(importlib.import_module, name) for name in _MODULES), _rehearse]


def _rehearse() -> None:
    """Goes through the usual first steps, for the modules and caches that they load on first use."""
    import matplotlib.pyplot as plt
    import pandas as pd

    from kernelexec_kernel import values
    from kernelexec_kernel.workers.python.charts.rendering import render

    frame = pd.read_csv(io.StringIO("name,value\na,1\nb,2.5\n"))
    format_display_data(frame.groupby("name").sum().describe())
    tables.take_short_forms()
    buffer = io.BytesIO()
    values.dump(frame, buffer)
    buffer.seek(0)
    values.load(buffer)
    render(frame.plot.bar(x="name", title="Title").figure)
    render(frame.plot().figure)
    plt.close("all")
