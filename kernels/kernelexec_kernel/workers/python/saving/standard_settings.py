"""Reads the settings of the interpreter, its standard library and IPython, each as the calls that make it again."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.compat import random_state
from kernelexec_kernel.workers.python.library import Calls, Settings
from kernelexec_kernel.workers.python.saving import process, rebuild, registering_calls
from kernelexec_kernel.workers.python.saving.reducers.files import dialect_options

_USUAL_RECURSION_LIMITS = (1000, 3000)  # Python's own, and the one that completing code leaves.
_USUAL_EXTENSIONS = ("storemagic", "kernelexec")


def _logging(logging: Any) -> Calls:
    calls: Calls = [partial(logging.disable, logging.root.manager.disable)] if logging.root.manager.disable else []
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if not isinstance(logger, logging.Logger):
            continue
        if logger.level != (logging.WARNING if logger is logging.root else logging.NOTSET):
            calls.append(partial(logger.setLevel, logger.level))
        handlers = [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
        if handlers or logger.disabled or not logger.propagate:
            kept = {name: getattr(logger, name) for name in ("handlers", "disabled", "propagate")}
            calls.append(partial(rebuild.setstate, logger, kept))
        # The kernel adds its own filters again, and a later release may not have their modules.
        filters = [each for each in logger.filters if not str(getattr(each, "__module__", "")).startswith("kernelexec")]
        calls += [partial(logger.addFilter, each) for each in filters]
    if logging._warnings_showwarning:
        calls.append(partial(logging.captureWarnings, True))
    usual = range(logging.NOTSET, logging.CRITICAL + 1, 10)
    return calls + [
        partial(logging.addLevelName, *each) for each in logging._levelToName.items() if each[0] not in usual
    ]


def _warning_filters(warnings: Any) -> Calls:
    changed = warnings.filters != process.starting_warning_filters()
    return [warnings.resetwarnings, partial(rebuild.warning_filters, list(warnings.filters))] if changed else []


def _interpreter(_: Any) -> Calls:
    mask = os.umask(0o022)
    os.umask(mask)
    calls: Calls = [partial(os.umask, mask)]
    if sys.getrecursionlimit() not in _USUAL_RECURSION_LIMITS:
        calls.append(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    if hasattr(sys, "get_int_max_str_digits"):
        calls.append(partial(sys.set_int_max_str_digits, sys.get_int_max_str_digits()))
    return calls


def _ipython(ipython: Any) -> Calls:
    """Reads what `%load_ext`, `%precision` and `%config` have set that changes a cell's output."""
    shell = ipython.get_ipython()
    extensions = sorted(each for each in shell.extension_manager.loaded if not each.startswith(_USUAL_EXTENSIONS))
    calls: Calls = [partial(rebuild.call_shell, "extension_manager.load_extension", each) for each in extensions]
    if precision := shell.display_formatter.formatters["text/plain"].float_precision:
        calls.append(partial(rebuild.call_shell, "run_line_magic", "precision", precision))
    if shell.ast_node_interactivity != "last_expr":
        calls.append(partial(rebuild.call_shell, "set_trait", "ast_node_interactivity", shell.ast_node_interactivity))
    return calls


def pair(getter: str, setter: str) -> Callable[[Any], Calls]:
    """Describes a setting that one function of its module reads and another writes."""
    return lambda module: [partial(rebuild.call, module.__name__, setter, operator.attrgetter(getter)(module)())]


def _csv_dialects(csv: Any) -> Calls:
    own = [name for name in csv.list_dialects() if name not in ("excel", "excel-tab", "unix")]
    return [partial(csv.register_dialect, name, **dialect_options(csv.get_dialect(name))) for name in own]


def _sqlite_adapters(sqlite3: Any) -> Calls:
    pairs = [(sqlite3.register_adapter, kind, each) for (kind, _), each in sqlite3.adapters.items()]
    pairs += [(sqlite3.register_converter, name, each) for name, each in sqlite3.converters.items()]
    return [partial(add, key, each) for add, key, each in pairs if getattr(each, "__module__", "") != "sqlite3.dbapi2"]


def _magics(ipython: Any) -> Calls:
    shell = ipython.get_ipython()
    aliases = sorted(set(shell.alias_manager.aliases) - set(shell.alias_manager.default_aliases))
    calls: Calls = [partial(rebuild.call_shell, "alias_manager.define_alias", *each) for each in aliases]
    return calls + [
        partial(rebuild.call_shell, "register_magic_function", function, kind, name)
        for kind, magics in shell.magics_manager.magics.items()
        for name, function in magics.items()
        if is_from_a_cell(function)
    ]


def _signal_handlers(signal: Any) -> Calls:
    # The worker needs SIGINT to stop a cell.
    handlers = ((number, signal.getsignal(number)) for number in signal.Signals if number != signal.SIGINT)
    return [partial(signal.signal, number, handler) for number, handler in handlers if is_from_a_cell(handler)]


def is_from_a_cell(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__"


def global_generator(getter: str, setter: str, **options: object) -> Callable[[Any], Calls]:
    """Describes a module's random state."""

    def read(module: Any) -> Calls:
        calls: Calls = [partial(rebuild.call, module.__name__, setter, getattr(module, getter)(**options))]
        if random_state.generators()[module.__name__].is_unseeded(module):
            calls.append(partial(rebuild.unseeded_global, module.__name__))
        return calls

    return read


BEFORE_LIBRARIES: Settings = {
    "<MIME types>": ("mimetypes", registering_calls.made_to),
    "<XML namespaces>": ("xml.etree.ElementTree", registering_calls.made_to),
    "<CSV dialects>": ("csv", _csv_dialects),
    "<SQLite adapters>": ("sqlite3", _sqlite_adapters),
    "<magics>": ("IPython", _magics),
    "<signal handlers>": ("signal", _signal_handlers),
    "<interpreter settings>": ("sys", _interpreter),
    "<time zone>": ("time", lambda time: [time.tzset] if "TZ" in os.environ else []),
    "<locale>": (
        "locale",
        lambda it: [partial(rebuild.call, "locale", "setlocale", it.LC_ALL, it.setlocale(it.LC_ALL))],
    ),
    "<random state>": ("random", global_generator("getstate", "setstate")),
    "<decimal context>": ("decimal", pair("getcontext", "setcontext")),
    "<CSV field size limit>": ("csv", pair("field_size_limit", "field_size_limit")),
    "<first weekday>": ("calendar", pair("firstweekday", "setfirstweekday")),
    "<socket timeout>": ("socket", pair("getdefaulttimeout", "setdefaulttimeout")),
    "<logging settings>": ("logging", _logging),
    "<IPython settings>": ("IPython", _ipython),  # `%precision` sets libraries' options too.
}
# The modules that loading imports add filters of their own.
AFTER_LIBRARIES: Settings = {"<warning filters>": ("warnings", _warning_filters)}
