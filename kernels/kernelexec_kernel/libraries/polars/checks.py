"""Findings about Polars' eager calls. A column knows how many nulls it has, so most calls are cleared for nothing."""

from __future__ import annotations

import re
from typing import Any

import polars as pl

from kernelexec_kernel.libraries import damage
from kernelexec_kernel.workers.python.watching import Call, watch

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_STEP = re.compile(r"\.(\w+)\(")
_CONVERSIONS = {"cast", "strptime", "to_integer", "replace_strict"}
# A null that any other step makes, such as `shift`, is meant.
_HARMLESS = {"alias", "strict_cast", "strip_chars", "replace", "replace_all", "lowercase", "uppercase", "by_name"}
_TESTS = ("is_null", "is_not_null", "null_count")


def install() -> None:
    watch(pl.DataFrame, "with_columns", _computed)
    watch(pl.DataFrame, "select", _computed)
    watch(pl.DataFrame, "cast", _cast)
    watch(pl.DataFrame, "join", _joined)
    watch(pl.Series, "cast", _converted)
    watch(pl.Series, "replace_strict", _converted)
    for name in ("to_date", "to_datetime", "to_time", "strptime", "to_integer"):
        watch(type(pl.Series([], dtype=pl.String).str), name, _parsed)


def _computed(call: Call, frame: Any, *expressions: Any, **named: Any) -> None:
    if call.result.height != frame.height or not any(each.null_count() for each in call.result.get_columns()):
        return
    given = [each for group in expressions for each in (group if isinstance(group, (list, tuple)) else [group])]
    given += [each.alias(name) for name, each in named.items() if isinstance(each, pl.Expr)]
    for expression in given:
        steps = set(_STEP.findall(_QUOTED.sub("", str(expression)))) if isinstance(expression, pl.Expr) else set()
        if steps & _CONVERSIONS and steps <= _CONVERSIONS | _HARMLESS:
            outputs, roots = frame.lazy().select(expression).collect_schema().names(), expression.meta.root_names()
            for name in outputs if len(roots) <= 1 else ():
                _report(frame[roots[0] if roots else name], call.result[name])


def _cast(call: Call, frame: Any, *args: Any, **options: Any) -> None:
    for source, result in zip(frame.get_columns(), call.result.get_columns()):
        _report(source, result)


def _converted(call: Call, source: Any, *args: Any, **options: Any) -> None:
    if call.result.null_count() > source.null_count() and call.next_step() not in _TESTS:
        _report(source, call.result)


def _parsed(call: Call, methods: Any, *args: Any, **options: Any) -> None:
    _converted(call, pl.Series._from_pyseries(methods._s))


def _report(source: Any, result: Any) -> None:
    if result.null_count() > source.null_count():
        lost = source.filter(result.is_null()).drop_nulls()
        if lost.dtype == pl.String:
            lost = lost.filter(~lost.str.strip_chars().str.to_lowercase().is_in(damage.BLANKS))
        if len(lost):
            damage.values_lost(source.name or None, len(lost), len(source), lost[0], became="null")


def _joined(call: Call, left: Any, other: Any, on: Any = None, how: str = "inner", **options: Any) -> None:
    if how not in ("inner", "left", "right", "full") or left is other:
        return
    sides = [(left, _names(options.get("left_on") or on)), (other, _names(options.get("right_on") or on))]
    (table, keys), (lookup, lookup_keys) = sides[::-1] if how == "right" else sides
    result, said = call.result, damage.Join(damage.label(keys), table.height, "left" if how == "right" else "right")
    nulls_equal = options.get("nulls_equal") or options.get("join_nulls")
    matching = {"left_on": keys, "right_on": lookup_keys, **({"nulls_equal": True} if nulls_equal else {})}
    own, others = table.select(keys), lookup.select(lookup_keys)
    extra = 0
    # In an inner join, repeats can make up for dropped rows. That is ruled out only where it costs little.
    if result.height != table.height or (how == "inner" and lookup.height <= max(table.height // 100, 10_000)):
        counts = others.group_by(lookup_keys, maintain_order=True).len("<rows>").filter(pl.col("<rows>") > 1)
        if counts.height and (repeated := own.join(counts, **matching)).height:
            extra = repeated["<rows>"].cast(pl.Int64).sum() - repeated.height
            if "validate" not in options:
                found = repeated.select(keys)
                said.multiplied(extra, result.height, found.n_unique(), found.row(0))
    if how == "full" or lookup.width == len(lookup_keys):
        return
    if how == "inner":
        may_lack = result.height - extra < table.height
    else:
        brought = (name for name in lookup.columns if name not in lookup_keys and name not in table.columns)
        may_lack = all(result[name].null_count() for name in brought) and call.next_step() != "fill_null"
    if may_lack and (alone := own.join(others, how="anti", **matching)).height:
        said.unmatched(alone.height, alone.row(0), are_dropped=how == "inner")


def _names(keys: Any) -> list[str]:
    names = list(keys) if isinstance(keys, (list, tuple)) else [keys]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("A key that is computed is not checked")
    return names
