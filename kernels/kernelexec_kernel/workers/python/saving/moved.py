"""What earlier releases saved under names or in forms that have changed since."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

_PACKAGE = "kernelexec_kernel."
_REBUILD = "workers.python.saving.rebuild:"

_NAMES = {
    **{
        f"{_REBUILD}{name}": f"{module}:{name}"
        for module, names in {
            "libraries.numpy.saving": "array objects_setstate view mapped_array masked_array",
            "libraries.pandas": "register_accessor",
            "libraries.pandas.saving": "frame_setstate unwritten_workbook_setstate",
            "libraries.polars": "polars_series",
            "libraries.pyarrow": "arrow_buffer",
            "workers.python.saving.reducers.sqlite": "database sqlite_setstate sqlite_cursor",
        }.items()
        for name in names.split()
    },
    f"{_REBUILD}entropy": "libraries.numpy.randomness:Entropy",
    f"{_REBUILD}duckdb_connection": "libraries.duckdb.saving:open_connection",
    f"{_REBUILD}duckdb_setstate": "libraries.duckdb.saving:old_setstate",
    # A variable names one of these after `from plotly.io import write_image`.
    "workers.python.charts.web:show_plotly": "libraries.plotly:show",
    "workers.python.charts.web:plotly_to_image": "libraries.plotly:to_image",
    "workers.python.charts.web:plotly_write_image": "libraries.plotly:write_image",
    "workers.python.charts.vector:_in_child": "libraries.vl_convert.vector:_in_child",
}
# A function that a patch made is saved whole, with the module that has its globals.
_MODULES = {
    "workers.python.charts.web": "libraries.plotly",
    "workers.python.compat.charts": "libraries.vl_convert",
    "workers.python.compat.plain_text": "libraries.tqdm",
}

# Format version 1 holds each setting's value, and not the calls.
VERSION_1_SETTINGS: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "<random state>": ("random", lambda module, state: module.setstate(state)),
    "<NumPy random state>": ("numpy.random", lambda module, state: module.set_state(state)),
    "<matplotlib settings>": ("matplotlib", lambda module, changed: module.rcParams.update(changed)),
    "<pandas options>": ("pandas", lambda module, options: [module.set_option(*each) for each in options.items()]),
}


def present_name(module: str, name: str) -> tuple[str, str]:
    """Returns the module and the name that a pickle's global has now."""
    if module.startswith("cloudpickle") and name == "subimport":
        return __name__, _import.__name__
    if moved := _NAMES.get(f"{module.removeprefix(_PACKAGE)}:{name}"):
        module, _, name = f"{_PACKAGE}{moved}".partition(":")
    return module, name


def _import(module: str) -> Any:
    moved = _MODULES.get(module.removeprefix(_PACKAGE))
    return importlib.import_module(f"{_PACKAGE}{moved}" if moved else module)
