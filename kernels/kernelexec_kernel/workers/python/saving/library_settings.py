"""Reads the settings of the interpreter and of libraries, each as the calls that make it again."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.compat import random_state
from kernelexec_kernel.workers.python.saving import process, rebuild

Calls = list[Callable[[], object]]
Readers = dict[str, tuple[str, Callable[[Any], Calls]]]
"""This has each setting's name, its module, and a function that is given that module if it has been imported."""

_USUAL_RECURSION_LIMITS = (1000, 3000)  # Python's own, and the one that completing code leaves.
_USUAL_EXTENSIONS = ("storemagic", "kernelexec")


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
    if logging._warnings_showwarning:
        calls.append(partial(logging.captureWarnings, True))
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


def _color_codes(colors: Any) -> Calls:
    """Reads what "b", "r" and the other letters stand for, which seaborn's themes change."""
    named = colors.get_named_colors_mapping()
    changed = {code: named[code] for code, usual in colors.BASE_COLORS.items() if named[code] != usual}
    return [
        partial(rebuild.call, "matplotlib.colors", "colorConverter.colors.__setitem__", *each)
        for each in changed.items()
    ]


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


def _altair(altair: Any) -> Calls:
    """Reads the data transformer, whose options have the limit on rows, and the theme."""
    chosen = {name: getattr(altair, name) for name in ("data_transformers", "theme") if hasattr(altair, name)}
    return [
        partial(rebuild.call, "altair", f"{name}.enable", each.active, **each.options)
        for name, each in chosen.items()
        if getattr(each, "active", "default") != "default" or getattr(each, "options", None)
    ]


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


def _torch(torch: Any) -> Calls:
    is_strict, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    calls: Calls = [
        partial(rebuild.call, "torch", "set_default_dtype", torch.get_default_dtype()),
        partial(rebuild.call, "torch", "set_grad_enabled", torch.is_grad_enabled()),
        partial(rebuild.call, "torch", "set_printoptions", **vars(torch._tensor_str.PRINT_OPTS)),
    ]
    if is_strict:  # The call is slow, since it imports the compiler.
        calls.append(partial(rebuild.call, "torch", "use_deterministic_algorithms", True, warn_only=only_warns))
    return calls


def _duckdb(duckdb: Any) -> Calls:
    """Saves DuckDB's default connection, for which it is enough to pickle it."""
    return [partial(rebuild.same, rebuild.duckdb_default())] if hasattr(duckdb, "DuckDBPyConnection") else []


def _pair(getter: str, setter: str) -> Callable[[Any], Calls]:
    """Describes a setting that one function of its module reads and another writes."""
    return lambda module: [partial(rebuild.call, module.__name__, setter, operator.attrgetter(getter)(module)())]


def _random_state(getter: str, setter: str, **options: object) -> Callable[[Any], Calls]:
    """Describes a module's global generator."""

    def read(module: Any) -> Calls:
        calls: Calls = [partial(rebuild.call, module.__name__, setter, getattr(module, getter)(**options))]
        if random_state.is_global_unseeded(module.__name__):
            calls.append(partial(rebuild.unseeded_global, module.__name__))
        return calls

    return read


READERS: Readers = {
    "<interpreter settings>": ("sys", _interpreter),
    "<time zone>": ("time", lambda time: [time.tzset] * ("TZ" in os.environ)),
    "<locale>": (
        "locale",
        lambda it: [partial(rebuild.call, "locale", "setlocale", it.LC_ALL, it.setlocale(it.LC_ALL))],
    ),
    "<random state>": ("random", _random_state("getstate", "setstate")),
    "<decimal context>": ("decimal", _pair("getcontext", "setcontext")),
    "<CSV field size limit>": ("csv", _pair("field_size_limit", "field_size_limit")),
    "<first weekday>": ("calendar", _pair("firstweekday", "setfirstweekday")),
    "<socket timeout>": ("socket", _pair("getdefaulttimeout", "setdefaulttimeout")),
    "<logging settings>": ("logging", _logging),
    "<IPython settings>": ("IPython", _ipython),  # Before NumPy's, since `%precision` sets those too.
    "<NumPy settings>": ("numpy", _numpy),
    "<NumPy random state>": ("numpy.random", _random_state("get_state", "set_state", legacy=False)),
    "<matplotlib settings>": ("matplotlib", _matplotlib),
    "<matplotlib color codes>": ("matplotlib.colors", _color_codes),
    "<Altair settings>": ("altair", _altair),
    "<pandas options>": ("pandas", _pandas),
    "<Polars settings>": ("polars", _pair("Config.save", "Config.load")),
    "<scikit-learn settings>": ("sklearn", lambda it: [partial(it.set_config, **it.get_config())]),
    "<PyTorch settings>": ("torch", _torch),
    "<PyTorch random state>": ("torch", _random_state("get_rng_state", "set_rng_state")),
    "<DuckDB's default connection>": ("duckdb", _duckdb),
    # Last, because the modules that loading imports add filters of their own.
    "<warning filters>": ("warnings", _warning_filters),
}
