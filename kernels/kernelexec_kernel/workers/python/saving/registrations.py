"""Reads what cells have registered with libraries, such as fonts, each as the calls that register it again."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.compat import registering_calls
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.library_settings import Calls, Readers
from kernelexec_kernel.workers.python.saving.reducers.files import dialect_options

_YAML_TABLES = ("representers", "multi_representers", "constructors", "multi_constructors", "implicit_resolvers")
_TQDM_CLASSES = ("DataFrameGroupBy", "SeriesGroupBy", "Rolling", "Expanding")


def _recorded_calls(module: Any) -> Calls:
    calls = registering_calls.made_to(module.__name__)
    return [partial(rebuild.call, module.__name__, name, *arguments, **options) for name, arguments, options in calls]


def _is_from_a_cell(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__"


def _pdf_fonts(metrics: Any) -> Calls:
    """Reads ReportLab's fonts, apart from the standard ones, which it registers as they are used."""
    own = {name: font for name, font in metrics._fonts.items() if name not in metrics.standardFonts}
    if not own:
        return []
    # One font may be registered under several names, which `registerFont` cannot be given.
    tables = [(metrics.__name__, "_fonts", own), (metrics.__name__, "_dynFaceNames", metrics._dynFaceNames)]
    if families := sys.modules.get("reportlab.lib.fonts"):
        tables += [(families.__name__, name, getattr(families, name)) for name in ("_tt2ps_map", "_ps2tt_map")]
    return [partial(rebuild.call, module, f"{name}.update", entries) for module, name, entries in tables]


def _pandas_accessors(pandas: Any) -> Calls:
    return [
        partial(rebuild.register_accessor, kind.__name__.lower(), name, getattr(kind, name))
        for kind in (pandas.DataFrame, pandas.Series, pandas.Index)
        for name in sorted(kind._accessors)
        if _is_from_a_cell(getattr(kind, name, None))
    ]


def _progress_methods(pandas: Any) -> Calls:
    """Reads the methods that `tqdm.pandas()` adds."""
    if not hasattr(pandas.DataFrame, "progress_apply"):
        return []
    kinds = [pandas.DataFrame, pandas.Series, *(getattr(pandas.api.typing, name) for name in _TQDM_CLASSES)]
    added = ((kind, name) for kind in kinds for name in dir(kind) if name.startswith("progress_"))
    return [partial(setattr, kind, name, getattr(kind, name)) for kind, name in added]


def _csv_dialects(csv: Any) -> Calls:
    own = [name for name in csv.list_dialects() if name not in ("excel", "excel-tab", "unix")]
    return [partial(csv.register_dialect, name, **dialect_options(csv.get_dialect(name))) for name in own]


def _sqlite_adapters(sqlite3: Any) -> Calls:
    pairs = [(sqlite3.register_adapter, kind, each) for (kind, _), each in sqlite3.adapters.items()]
    pairs += [(sqlite3.register_converter, name, each) for name, each in sqlite3.converters.items()]
    return [partial(add, key, each) for add, key, each in pairs if getattr(each, "__module__", "") != "sqlite3.dbapi2"]


def _yaml_tables(yaml: Any) -> Calls:
    """Reads PyYAML's dumpers and loaders, each of which gets a table of its own only when something is added to it."""
    kinds = [kind for name, kind in vars(yaml).items() if name.endswith(("Dumper", "Loader"))]
    tables = ((kind, f"yaml_{name}") for kind in kinds for name in _YAML_TABLES)
    return [partial(setattr, kind, name, vars(kind)[name]) for kind, name in tables if name in vars(kind)]


def _magics(ipython: Any) -> Calls:
    shell = ipython.get_ipython()
    aliases = sorted(set(shell.alias_manager.aliases) - set(shell.alias_manager.default_aliases))
    calls: Calls = [partial(rebuild.call_shell, "alias_manager.define_alias", *each) for each in aliases]
    return calls + [
        partial(rebuild.call_shell, "register_magic_function", function, kind, name)
        for kind, magics in shell.magics_manager.magics.items()
        for name, function in magics.items()
        if _is_from_a_cell(function)
    ]


def _signal_handlers(signal: Any) -> Calls:
    # The worker needs SIGINT to stop a cell.
    handlers = ((number, signal.getsignal(number)) for number in signal.Signals if number != signal.SIGINT)
    return [partial(signal.signal, number, handler) for number, handler in handlers if _is_from_a_cell(handler)]


READERS: Readers = {
    "<matplotlib fonts>": ("matplotlib.font_manager", _recorded_calls),
    "<matplotlib colormaps>": ("matplotlib.cm", _recorded_calls),
    "<MIME types>": ("mimetypes", _recorded_calls),
    "<SymPy printing>": ("sympy.interactive.printing", _recorded_calls),
    "<XML namespaces>": ("xml.etree.ElementTree", _recorded_calls),
    "<ReportLab fonts>": ("reportlab.pdfbase.pdfmetrics", _pdf_fonts),
    "<pandas accessors>": ("pandas", _pandas_accessors),
    "<tqdm's pandas methods>": ("pandas", _progress_methods),
    "<CSV dialects>": ("csv", _csv_dialects),
    "<SQLite adapters>": ("sqlite3", _sqlite_adapters),
    "<YAML representers and constructors>": ("yaml", _yaml_tables),
    "<magics>": ("IPython", _magics),
    "<signal handlers>": ("signal", _signal_handlers),
}
