"""What cells change in libraries and in their own modules. Each setting is saved as the calls that make it again."""

from __future__ import annotations

import contextlib
import importlib
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python import own_modules
from kernelexec_kernel.workers.python.saving import process, rebuild
from kernelexec_kernel.workers.python.saving.losses import Losses, explain

Calls = list[Callable[[], object]]

# `name.attribute = ...`, or `name.attribute["key"] = ...`, with any number of attributes.
_ASSIGNMENT = re.compile(r"""(?<![\w.])(\w+)((?:\.\w+)*)(?:\[["']([^"'\\\n]*)["']\])?[ \t]*[-+*/|]?=(?!=)""")
# These are restored in another way, or belong to the worker.
_NOT_ASSIGNED = re.compile(r"sys\.(?:std\w+|path|modules)\b|os\.environ\b")
_USUAL_RECURSION_LIMITS = (1000, 3000)  # Python's own, and the one that completing code leaves.


def is_setting(name: str) -> bool:
    """Tells a setting's name from a variable's."""
    return name.startswith("<") and name.endswith(">")


def capture(namespace: dict[str, Any], losses: Losses) -> dict[str, Calls]:
    """Returns the calls for each setting. A setting that cannot be read joins `losses`."""
    found = {}
    for name, (module, read) in _LIBRARY_SETTINGS.items():
        try:
            if module in sys.modules and (calls := read(sys.modules[module])):
                found[name] = calls
        except Exception as error:
            losses.unsaved[name] = explain(error)
    for name, call in (*_own_module_data(losses), *_assignments(namespace)):
        found[f"<{name}>"] = [call]
    return found


def apply(name: str, saved: Any, version: int) -> None:
    """Makes a saved setting again."""
    if version == 1:
        module, write = _VERSION_1[name]
        write(importlib.import_module(module), saved)
    else:
        for call in saved:
            call()


def library_home(name: str, value: object) -> types.ModuleType | None:
    """Returns the library of which a variable is an instance imported by name, as after `from mpmath import mp`."""
    origin = str(type(value).__module__)
    for each in (origin.partition(".")[0], origin):
        module = sys.modules.get(each)
        is_library = each not in ("builtins", "__main__") and not own_modules.is_own(each)
        if is_library and name in getattr(module, "__dict__", ()) and vars(module)[name] is value:
            return module
    return None


def _own_module_data(losses: Losses) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yields the globals of the session's own modules, which are imported afresh on loading and so would be reset."""
    for name, is_current in own_modules.loaded().items():
        if not is_current:
            losses.differences.append(f"The module `{name}` is imported afresh from its file, which had changed.")
            continue
        module = sys.modules[name]
        if getattr(module.__spec__, "name", None) != name:
            continue
        for key, value in list(vars(module).items()):
            if not (key.startswith("__") or callable(value) or isinstance(value, types.ModuleType)):
                yield f"{name}.{key}", partial(setattr, module, key, value)


def _assignments(namespace: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    """Finds in the cells' text what they have set on modules, and on classes and objects that belong to libraries."""
    text = "".join(line for lines in process.cell_sources().values() for line in lines)
    for name, attributes, key in dict.fromkeys(_ASSIGNMENT.findall(text)):
        root, path = namespace.get(name), attributes.split(".")[1:]
        is_module = isinstance(root, types.ModuleType)
        is_imported_class = isinstance(root, type) and root.__module__ != "__main__"
        if not (path or key) or not (is_module or is_imported_class or library_home(name, root)):
            continue
        title = f"{getattr(root, '__name__', name)}{attributes}" + f"[{key!r}]" * bool(key)
        with contextlib.suppress(Exception):  # The assignment may have failed, or never have run.
            value: Any = operator.attrgetter(attributes[1:])(root) if path else root
            if not _NOT_ASSIGNED.match(title):
                yield title, partial(rebuild.assign, root, path, key, value[key] if key else value)


def _logging(logging: Any) -> Calls:
    calls: Calls = [partial(logging.disable, logging.root.manager.disable)] * bool(logging.root.manager.disable)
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
    usual = range(logging.NOTSET, logging.CRITICAL + 1, 10)
    return calls + [
        partial(logging.addLevelName, *each) for each in logging._levelToName.items() if each[0] not in usual
    ]


def _warning_filters(warnings: Any) -> Calls:
    changed = warnings.filters != process.starting_warning_filters()
    return [warnings.resetwarnings, partial(rebuild.warning_filters, list(warnings.filters))] * changed


def _interpreter(_: Any) -> Calls:
    mask = os.umask(0o022)
    os.umask(mask)
    calls: Calls = [partial(os.umask, mask)]
    if sys.getrecursionlimit() not in _USUAL_RECURSION_LIMITS:
        calls.append(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    if hasattr(sys, "get_int_max_str_digits"):
        calls.append(partial(sys.set_int_max_str_digits, sys.get_int_max_str_digits()))
    return calls


def _matplotlib(matplotlib: Any) -> Calls:
    original = matplotlib.rcParamsOrig
    changed = {key: each for key, each in dict.items(matplotlib.rcParams) if key != "backend" and each != original[key]}
    return [partial(rebuild.call, "matplotlib", "rcParams.update", changed)] if changed else []


def _pandas(pandas: Any) -> Calls:
    config = pandas._config.config
    options = {key: each for key, each in config._registered_options.items() if key not in config._deprecated_options}
    return [
        partial(pandas.set_option, key, value)
        for key, option in options.items()
        if (value := pandas.get_option(key)) != option.defval
    ]


def _numpy(numpy: Any) -> Calls:
    return [partial(numpy.set_printoptions, **numpy.get_printoptions()), partial(numpy.seterr, **numpy.geterr())]


def _duckdb(duckdb: Any) -> Calls:
    """Saves DuckDB's default connection, for which it is enough to pickle it."""
    return [partial(rebuild.same, rebuild.duckdb_default())] if hasattr(duckdb, "DuckDBPyConnection") else []


def _pair(getter: str, setter: str) -> Callable[[Any], Calls]:
    """Describes a setting that one function of its module reads and another writes."""
    return lambda module: [partial(rebuild.call, module.__name__, setter, operator.attrgetter(getter)(module)())]


# Each is saved only if its module has been imported.
_LIBRARY_SETTINGS: dict[str, tuple[str, Callable[[Any], Calls]]] = {
    "<interpreter settings>": ("sys", _interpreter),
    "<time zone>": ("time", lambda time: [time.tzset] * ("TZ" in os.environ)),
    "<locale>": (
        "locale",
        lambda it: [partial(rebuild.call, "locale", "setlocale", it.LC_ALL, it.setlocale(it.LC_ALL))],
    ),
    "<random state>": ("random", _pair("getstate", "setstate")),
    "<decimal context>": ("decimal", _pair("getcontext", "setcontext")),
    "<CSV field size limit>": ("csv", _pair("field_size_limit", "field_size_limit")),
    "<first weekday>": ("calendar", _pair("firstweekday", "setfirstweekday")),
    "<socket timeout>": ("socket", _pair("getdefaulttimeout", "setdefaulttimeout")),
    "<logging settings>": ("logging", _logging),
    "<NumPy settings>": ("numpy", _numpy),
    "<NumPy random state>": (
        "numpy.random",
        lambda it: [partial(rebuild.call, "numpy.random", "set_state", it.get_state(legacy=False))],
    ),
    "<matplotlib settings>": ("matplotlib", _matplotlib),
    "<pandas options>": ("pandas", _pandas),
    "<Polars settings>": ("polars", _pair("Config.save", "Config.load")),
    "<scikit-learn settings>": ("sklearn", lambda it: [partial(it.set_config, **it.get_config())]),
    "<PyTorch random state>": ("torch", _pair("get_rng_state", "set_rng_state")),
    "<DuckDB's default connection>": ("duckdb", _duckdb),
    # Last, because the modules that loading imports add filters of their own.
    "<warning filters>": ("warnings", _warning_filters),
}

# Format version 1 holds each setting's value, and not the calls.
_VERSION_1: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "<random state>": ("random", lambda module, state: module.setstate(state)),
    "<NumPy random state>": ("numpy.random", lambda module, state: module.set_state(state)),
    "<matplotlib settings>": ("matplotlib", lambda module, changed: module.rcParams.update(changed)),
    "<pandas options>": ("pandas", lambda module, options: [module.set_option(*each) for each in options.items()]),
}
