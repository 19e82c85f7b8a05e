"""Types of the standard library, and the packed forms of long lists."""

from __future__ import annotations

import datetime as dt
import pathlib
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import chain, compress, repeat
from operator import is_, itemgetter
from typing import Any
from uuid import UUID

from .kinds import Node, NoneType, Options, Unsupported, builder, require

PACKED_TYPES = (NoneType, bool, int, float, str)
PACKED_CODES = {cls: code for code, cls in enumerate(PACKED_TYPES)}
FACTORIES = {cls.__name__: cls for cls in (list, dict, set, frozenset, tuple, int, float, complex, bool, str, bytes)}
PATHS = {name: getattr(pathlib, name) for name in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")}
ZONE = (dt.tzinfo, NoneType)


def pack(items: Sequence[Any], options: Options) -> Node | None:
    """Returns a form for many scalars, or many dicts of scalars, that is written and read without a loop in Python."""
    if len(items) < 32:
        return None
    types = set(map(type, items))
    if types != {dict}:
        return _pack_scalars(items, types, options)
    if not 0 < len(items[0]) <= 64 or set(map(len, items)) != {len(items[0])}:
        return None
    if set(map(type, chain.from_iterable(items))) != {str}:
        return None
    layouts = {tuple(sorted(keys)) if options.canonical else keys for keys in set(map(tuple, items))}
    if len(layouts) > 1:
        return None
    keys = layouts.pop()
    columns = (list(map(itemgetter(key), items)) for key in keys)
    packed = [_pack_scalars(column, set(map(type, column)), options) for column in columns]
    return Node("records", keys, *packed) if all(packed) else None


def _pack_scalars(items: Sequence[Any], types: set[type], options: Options) -> Node | None:
    if not types.issubset(PACKED_TYPES):
        return None
    if len(types) == 1:
        codes = bytes([PACKED_CODES[type(items[0])]]) * len(items)
        groups = dict.fromkeys(types, items)
    else:
        each = list(map(type, items))
        codes = bytes(map(PACKED_CODES.__getitem__, each))
        groups = {cls: list(compress(items, map(is_, each, repeat(cls)))) for cls in types}
    _, bools, ints, floats, texts = (groups.get(cls, ()) for cls in PACKED_TYPES)
    # Long strings may be one shared object, which joining would multiply.
    if sum(map(len, texts)) > 256 * len(texts):
        return None
    text = "\0".join(texts)
    if text.count("\0") > max(len(texts) - 1, 0):
        return None
    if options.canonical:
        floats = [number if number == number else float("nan") for number in floats]
    try:
        numbers = struct.pack(f"<{len(ints)}q", *ints), struct.pack(f"<{len(floats)}d", *floats)
    except struct.error:
        return None
    return Node("scalars", codes, bytes(bools), *numbers, text)


@builder("scalars", bytes, bytes, bytes, bytes, str)
def _scalars(codes: bytes, bools: bytes, ints: bytes, floats: bytes, text: str) -> list[Any]:
    counts = [codes.count(code) for code in PACKED_CODES.values()]
    groups: list[list[Any]] = [
        [None] * counts[0],
        list(map(bool, bools)),
        list(struct.unpack(f"<{counts[2]}q", ints)),
        list(struct.unpack(f"<{counts[3]}d", floats)),
        text.split("\0") if counts[4] else [],
    ]
    require(list(map(len, groups)) == counts and sum(counts) == len(codes), "packed items differ in number")
    if len(codes) in counts:
        return groups[counts.index(len(codes))]
    return list(map(next, map(list(map(iter, groups)).__getitem__, codes)))


@builder("records", tuple, rest=list)
def _records(keys: tuple[str, ...], *columns: list[Any]) -> list[Any]:
    require(set(map(type, keys)) == {str} and len(set(keys)) == len(keys) == len(columns), "records have bad keys")
    require(len(set(map(len, columns))) == 1, "records have columns of different lengths")
    return list(map(dict, map(zip, repeat(keys), zip(*columns))))


@cache
def _zone_keys() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


@builder("zone", str)
def named_zone(key: str) -> dt.tzinfo:
    import zoneinfo

    # ZoneInfo would use the key as a path, and then as the name of a module.
    require(key in _zone_keys(), f"unknown time zone {key!r:.80}")
    return zoneinfo.ZoneInfo(key)


def portable_zone(zone: Any) -> Any:
    """Returns the standard library's twin of a pytz or dateutil zone, which the other side may not have."""
    if not type(zone).__module__.startswith(("pytz", "dateutil")):
        return zone
    offset = zone.utcoffset(None)
    if offset is not None:
        return dt.timezone(offset)
    key = getattr(zone, "zone", None) or str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2]
    return named_zone(key) if key in _zone_keys() else zone


def _clock(value: Any) -> tuple[Any, ...]:
    return value.fold, portable_zone(value.tzinfo), value.hour, value.minute, value.second, value.microsecond


def _datetime(value: dt.datetime) -> Node:
    zone = portable_zone(value.tzinfo)
    if zone is not value.tzinfo:
        value = value.astimezone(zone)
    return Node("datetime", *_clock(value), value.year, value.month, value.day)


def _mapping(value: Any) -> dict[Any, Any]:
    return dict(value.items())


# A subclass is listed before its base.
REDUCERS: dict[type, Callable[[Any], object]] = {
    complex: lambda value: Node("complex", value.real, value.imag),
    bytearray: lambda value: Node("bytearray", bytes(value)),
    range: lambda value: Node("range", value.start, value.stop, value.step),
    OrderedDict: lambda value: Node("OrderedDict", _mapping(value)),
    Counter: lambda value: Node("Counter", _mapping(value)),
    deque: lambda value: Node("deque", list(value), value.maxlen),
    dt.datetime: _datetime,
    dt.date: lambda value: Node("date", value.toordinal()),
    dt.time: lambda value: Node("time", *_clock(value)),
    dt.timedelta: lambda value: Node("timedelta", value.days, value.seconds, value.microseconds),
    dt.timezone: lambda value: Node("timezone", *value.__getinitargs__()),
    Decimal: lambda value: Node("Decimal", Decimal.__str__(value)),
    Fraction: lambda value: Node("Fraction", int(value.numerator), int(value.denominator)),
    UUID: lambda value: Node("UUID", value.bytes),
    **{cls: lambda value, name=name: Node("path", name, str(value)) for name, cls in PATHS.items()},
    dict: _mapping,
    **{cls: cls for cls in (list, tuple, set, frozenset)},
    bytes: lambda value: bytes(memoryview(value)),
    str: lambda value: Node("plain", str.__str__(value)),
    int: lambda value: Node("plain", int.__int__(value)),
    float: lambda value: Node("plain", float.__float__(value)),
}


def reduce(value: Any, options: Options) -> object:
    cls = type(value)
    if cls is OrderedDict and options.canonical:
        return Node("OrderedDict", list(value), list(value.values()))
    if cls in REDUCERS:
        return REDUCERS[cls](value)
    if cls is defaultdict and value.default_factory in (None, *FACTORIES.values()):
        return Node("defaultdict", getattr(value.default_factory, "__name__", None), dict(value))
    if cls.__module__ == "zoneinfo" and getattr(value, "key", None) in _zone_keys():
        return Node("zone", value.key)
    if not options.allow_pickle:
        for base, reducer in REDUCERS.items():
            if issubclass(cls, base):
                return reducer(value)
    raise Unsupported


@builder("datetime", int, ZONE, rest=int)
def _build_datetime(fold: int, zone: Any, hour: int, minute: int, second: int, micro: int, *day: int) -> dt.datetime:
    return dt.datetime.combine(dt.date(*day), dt.time(hour, minute, second, micro, zone, fold=fold))


@builder("time", int, ZONE, rest=int)
def _build_time(fold: int, zone: Any, hour: int, minute: int, second: int, micro: int) -> dt.time:
    return dt.time(hour, minute, second, micro, zone, fold=fold)


@builder("defaultdict", (str, NoneType), dict, opaque=True)
def _defaultdict(factory: str | None, items: dict[Any, Any]) -> object:
    return defaultdict(None if factory is None else FACTORIES[factory], items)


builder("plain", (str, int, float), opaque=True)(lambda value: value)
builder("complex", float, float)(complex)
builder("bytearray", bytes)(bytearray)
builder("range", int, int, int)(range)
builder("OrderedDict", dict, opaque=True)(OrderedDict)
builder("Counter", dict, opaque=True)(Counter)
builder("deque", list, (int, NoneType), opaque=True)(deque)
builder("date", int)(dt.date.fromordinal)
builder("timedelta", int, int, int)(dt.timedelta)
builder("timezone", dt.timedelta, str)(dt.timezone)
builder("Decimal", str)(Decimal)
builder("Fraction", int, int)(Fraction)
builder("UUID", bytes)(lambda data: UUID(bytes=data))
builder("path", str, str)(lambda name, text: PATHS[name](text))
