"""Conversions and mappings that make values missing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.generic import NDFrame
from pandas.core.strings.accessor import StringMethods

from kernelexec_kernel.libraries import damage
from kernelexec_kernel.libraries.pandas.checks import dates
from kernelexec_kernel.workers.python.watching import Call, watch

# These call the function that the code has given them, as in `frame.apply(pd.to_numeric)`.
_RELAYS = ("pandas.core.apply.", "pandas.core.common.pipe", "pandas.core.common.apply_if_callable")
_CONVERTERS = ("to_numeric", "to_datetime", "to_timedelta")
_TESTS = ("isna", "isnull", "notna", "notnull")
_FILLS = ("fillna", "combine_first")
_TEXT_EDITS = "strip lstrip rstrip replace lower upper title capitalize zfill removeprefix removesuffix slice"


def install() -> None:
    watch(pd, "to_numeric", _converted, via=_RELAYS)
    watch(pd, "to_timedelta", _converted, via=_RELAYS)
    watch(pd, "to_datetime", _parsed_dates, via=(*_RELAYS, "pandas.io.parsers."))
    watch(pd, "cut", _binned, via=_RELAYS)
    watch(pd.Series, "map", _mapped)
    watch(pd.Index, "map", _mapped)
    watch(pd.Series, "apply", _applied)
    watch(pd.DataFrame, "map", _applied_to_cells)
    watch(NDFrame, "astype", _cast)
    watch(pd.DatetimeIndex, "__new__", _indexed)
    watch(pd.Categorical, "__init__", _categorised)
    watch(pd.Categorical, "set_categories", _recategorised, via=("pandas.core.arrays.categorical._delegate_method",))
    edits = tuple(f"pandas.core.strings.accessor.{name}" for name in _TEXT_EDITS.split())
    watch(StringMethods, "_wrap_result", _edited, via=edits)


def missing(values: Any) -> Any:
    """Returns a mask of the missing values, or None if there are none."""
    values = getattr(values, "_values", values)
    if isinstance(values, np.ndarray):
        kind = values.dtype.kind
        if kind in "iub" or not values.size or (kind == "f" and not np.isnan(values.min())):
            return None
    elif isinstance(values, pd.Categorical):
        return values.isna() if len(values) and values.codes.min() < 0 else None
    elif values.dtype.kind in "mM" and hasattr(values, "asi8"):
        return values.isna() if len(values) and values.asi8.min() == pd.NaT.value else None
    elif not values._hasna:
        return None
    mask = pd.isna(values)
    return mask if mask.any() else None


def _report(call: Call, source: Any, result: Any, mask: Any, *, why: str = "", unless_in: Any = ()) -> None:
    """Reports what `source` had at the places in `mask`."""
    if mask is None:
        return
    column = dates.as_series(source)
    counts = pd.Series(column.array.take(np.flatnonzero(mask)), copy=False).value_counts(sort=False)
    blanks = ("",) if why else damage.BLANKS
    is_blank = [isinstance(each, str) and each.strip().lower() in blanks for each in counts.index.tolist()]
    counts = counts[(counts.to_numpy() > 0) & ~np.array(is_blank, bool)]
    if len(counts) and len(unless_in):
        counts = counts[~counts.index.isin(list(unless_in))]
    if len(counts) and call.next_step() not in _TESTS:
        became = "NaT" if result.dtype.kind in "mM" else "NaN"
        commonest = counts.index[counts.argmax()]
        damage.values_lost(column.name, int(counts.sum()), len(column), commonest, became=became, why=why)


def _converted(call: Call, arg: Any, *args: Any, **options: Any) -> None:
    is_coerced = options.get("errors") == "coerce" or "coerce" in args
    if is_coerced and np.ndim(call.result) and not (hasattr(arg, "dtype") and arg.dtype == call.result.dtype):
        _report(call, arg, call.result, missing(call.result))


def _parsed_dates(call: Call, arg: Any, *args: Any, **options: Any) -> None:
    if isinstance(arg, (pd.DataFrame, Mapping)) or not pd.api.types.is_list_like(arg):
        return
    form = options.get("format")
    # Code that tries one format after another fills each attempt's gaps from the next.
    if not (form and any(name in call.origin.f_code.co_names for name in _FILLS)):
        _converted(call, arg, *args, **options)
    if form in (None, "mixed") and len(args) < 2:
        # A reader such as `read_csv` passes a bare array.
        column = dates.as_series(arg, call.local("col"))
        if options.get("dayfirst"):
            dates.check_year_first(column, call.result)
        elif not (call.is_given("dayfirst", options) or options.get("yearfirst")):
            dates.check(column, call.result, is_each_alone=form == "mixed")


def _indexed(call: Call, kind: type, data: Any = None, *args: Any, **options: Any) -> None:
    if "dayfirst" not in options and "yearfirst" not in options:
        dates.check(dates.as_series(data), call.result, is_each_alone=True)


def _binned(call: Call, x: Any, *args: Any, **options: Any) -> None:
    result = call.result[0] if isinstance(call.result, tuple) else call.result
    _report(call, x, result, missing(result), why=", which is in no bin")


def _mapped(call: Call, source: Any, *args: Any, **options: Any) -> None:
    mapper = args[0] if args else next(options.pop(name) for name in ("func", "arg", "mapper") if name in options)
    if getattr(mapper, "__name__", None) == "get":
        _report_unmapped(call, source, mapper.__self__, missing(call.result))
    elif callable(mapper):
        _applied(call, source, mapper, **options)
    elif call.result.dtype == object:
        # pandas fills the gaps with this one object, whose address is found far sooner than `isna` finds anything.
        mask = np.frombuffer(call.result._values, np.intp) == id(np.nan)
        _report_unmapped(call, source, mapper, mask if mask.any() else None)
    elif not (_has_categories(source.dtype) and source.dtype.categories.isin(list(mapper.keys())).all()):
        _report_unmapped(call, source, mapper, missing(call.result))


def _report_unmapped(call: Call, source: Any, mapping: Any, mask: Any) -> None:
    if mask is not None and not hasattr(mapping, "__missing__") and call.next_step() not in _FILLS:
        _report(call, source, call.result, mask, why=", which the mapping lacks", unless_in=mapping.keys())


def _applied(call: Call, source: Any, func: Any, *args: Any, **options: Any) -> None:
    if converter := _converter_in(func):
        _converted_one_by_one(call, source, call.result, converter, func, options)


def _applied_to_cells(call: Call, frame: Any, func: Any, *args: Any, **options: Any) -> None:
    if converter := _converter_in(func):
        for place in range(frame.shape[1]):
            _converted_one_by_one(call, frame.iloc[:, place], call.result.iloc[:, place], converter, func, options)


def _converter_in(func: Any) -> str | None:
    """Returns the conversion that a function is, or that it calls."""
    func = getattr(func, "func", func)
    names = (getattr(func, "__name__", ""), *getattr(getattr(func, "__code__", None), "co_names", ()))
    return next((name for name in _CONVERTERS if name in names), None)


def _converted_one_by_one(call: Call, source: Any, result: Any, converter: str, func: Any, options: Any) -> None:
    _report(call, source, result, missing(result))
    constants = getattr(getattr(func, "__code__", None), "co_consts", ())
    given = {*options, *getattr(func, "keywords", ()), *(x for each in constants if type(each) is tuple for x in each)}
    if converter == "to_datetime" and given.isdisjoint({"dayfirst", "yearfirst", "format"}):
        dates.check(dates.as_series(source), result, is_each_alone=True)


def _cast(call: Call, source: Any, dtype: Any, *args: Any, **options: Any) -> None:
    if source.ndim == 1:
        return _cast_column(call, source, call.result, dtype)
    for name, each in dtype.items() if isinstance(dtype, Mapping) else dict.fromkeys(source.columns, dtype).items():
        if _has_categories(each) or "datetime64" in str(each):
            _cast_column(call, source[name], call.result[name], each)
    return None


def _cast_column(call: Call, source: Any, result: Any, dtype: Any) -> None:
    if _has_categories(dtype):
        _report_categories(call, source, result)
    elif result.dtype.kind == "M":
        dates.check(source, result, is_each_alone=True)


def _has_categories(dtype: Any) -> bool:
    return getattr(dtype, "categories", None) is not None


def _categorised(call: Call, result: Any, values: Any, categories: Any = None, *args: Any, **options: Any) -> None:
    if categories is not None or _has_categories(options.get("dtype")):
        _report_categories(call, values, result)


def _recategorised(call: Call, source: Any, *args: Any, **options: Any) -> None:
    name = getattr(call.local("self"), "_name", None)
    _report_categories(call, dates.as_series(source, name), call.result)


def _report_categories(call: Call, source: Any, result: Any) -> None:
    _report(call, source, result, missing(result), why=", which is not among the categories")


def _edited(call: Call, methods: Any, *args: Any, **options: Any) -> None:
    """In a column of both text and numbers, as spreadsheets have, `.str` keeps only the text."""
    if methods._inferred_dtype in ("mixed", "mixed-integer") and call.result.ndim == 1:
        mask = missing(call.result)
        if mask is not None and call.next_step() not in _FILLS:
            _report(call, methods._orig, call.result, mask, why=", since .str works only on text")
