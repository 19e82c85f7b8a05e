"""Saves what the session's code has changed in any library, and names what cannot be saved.

A library's own changes cannot be told from a cell's by looking at it, so this goes by what the code says.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import marshal
import re
import sys
import types
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from kernelexec_kernel.workers.python import library, own_modules
from kernelexec_kernel.workers.python.library import Calls
from kernelexec_kernel.workers.python.saving import process, rebuild
from kernelexec_kernel.workers.python.saving.losses import Losses
from kernelexec_kernel.workers.python.saving.mentions import Mention, MentionReader, Place, changes_a_global
from kernelexec_kernel.workers.python.saving.setters import is_setter, stores_an_argument

_CONTAINERS = (list, dict, set, collections.deque, collections.defaultdict, collections.OrderedDict)
# These are restored in another way, or belong to the worker.
_LEFT_ALONE = re.compile(r"sys\.(?:_*std\w+|path\w*|modules)\b|os\.environ\b|warnings\.filters|linecache\.|kernelexec")
_HAS_THE_WORKERS_ENTRIES = ("sys.meta_path",)
# A reader in `standard_settings` has what these set, or else they set nothing that lasts.
_SAVED_SETTERS = (
    r"(?:asyncio|atexit|calendar|csv|decimal|locale|logging|os|random|signal|socket|sqlite3|warnings|xml\.etree)\..*",
    r"sys\.set(?:recursionlimit|_int_max_str_digits)|mimetypes\.add_type",
)
_MOST_NAMED = 6


def capture(namespace: dict[str, Any], losses: Losses) -> dict[str, Callable[[], object]]:
    """Returns the call that makes each change again, by the name of what was changed."""
    found: dict[str, Callable[[], object]] = {}
    lost: dict[str, None] = {}
    for mention, is_in_cell in _mentions(namespace).items():
        if mention.verb == "imports" or _LEFT_ALONE.match(str(mention.place)):
            continue
        with contextlib.suppress(Exception):  # The code may have failed, or never have run.
            if call := _restorer(mention, namespace):
                found.setdefault(*call)
            elif is_in_cell and _leaves_a_change(mention):
                lost[f"`{mention.place}{'()' if mention.verb == 'calls' else ''}`"] = None
    names = list(lost)
    for start in range(0, len(names), _MOST_NAMED):
        listed = ", ".join(names[start : start + _MOST_NAMED])
        losses.differences.append(f"What cells changed through {listed} is not saved. Do that again if it is needed.")
    return found


def imports(namespace: dict[str, Any]) -> dict[str, Calls]:
    """Returns a setting for each module that cells have imported and no variable holds. It may have changed others."""
    held = {place.module for _, place in _imported(namespace)}
    mentions = (each for each, is_in_cell in _mentions(namespace).items() if is_in_cell and each.verb == "imports")
    return {
        f"<import {name}>": [partial(importlib.import_module, name)]
        for name in (each.place.module for each in mentions)
        if getattr(sys.modules.get(name), "__spec__", None)
        and not (name in held or own_modules.is_own(name) or _LEFT_ALONE.match(name))
    }


def library_home(name: str, value: object) -> types.ModuleType | None:
    """Returns the library of which a variable is an instance imported by name, as after `from mpmath import mp`."""
    origin = str(type(value).__module__)
    for each in (origin.partition(".")[0], origin):
        module = sys.modules.get(each)
        is_library = each not in ("builtins", "__main__") and not own_modules.is_own(each)
        if is_library and name in getattr(module, "__dict__", ()) and vars(module)[name] is value:
            return module
    return None


def _mentions(namespace: dict[str, Any]) -> dict[Mention, bool]:
    """Returns each mention, with whether a cell has it. What an own module does on import is done again on loading."""
    found: dict[Mention, bool] = {}
    for name, is_current in own_modules.loaded().items():
        with contextlib.suppress(OSError, TypeError, ValueError):
            source = Path(sys.modules[name].__file__ or "").read_text() if is_current else ""
            found.update(dict.fromkeys(MentionReader({}).read(source), False))
    cells = _cells(frozenset(_imported(namespace)), len(sys.modules))
    for name, lines in process.cell_sources().items():
        if name not in cells.names:
            cells.mentions.update(dict.fromkeys(cells.reader.read("".join(lines)), True))
            cells.names.add(name)
    return found | cells.mentions


class _PastCells(NamedTuple):
    """The cells that have been read so far."""

    reader: MentionReader
    names: set[str]
    mentions: dict[Mention, bool]


@lru_cache(maxsize=1)
def _cells(imported: frozenset[tuple[str, Place]], module_count: int) -> _PastCells:
    """Some kernels save after every cell. What the cells mean changes only as modules are imported."""
    return _PastCells(MentionReader(dict(imported)), set(), {})


def _imported(namespace: dict[str, Any]) -> Iterator[tuple[str, Place]]:
    """Yields the variables that belong to a module, for those that no import statement made."""
    for name, value in list(namespace.items()):
        if issubclass(type(value), types.ModuleType):
            yield name, Place(str(vars(value).get("__name__")))
        elif home := library_home(name, value):
            yield name, Place(home.__name__).then(name)


def _restorer(mention: Mention, namespace: dict[str, Any]) -> tuple[str, Callable[[], object]] | None:
    verb, place = mention.verb, mention.place
    if verb == "calls":
        return _setting(place) if mention.arguments == 1 and _leaves_a_change(mention) else None
    if verb == "assigns":
        is_item, key = place.steps[-1]
        if not (is_item and _is_container(place.owner.get())):
            return str(place), partial(rebuild.put, *place.owner, is_item, key, place.get())
        verb, place = "changes", place.owner
    value = place.peek() if verb == "reads" else place.get()
    if not _is_container(value) or str(place) in _HAS_THE_WORKERS_ENTRIES or _is_saved_whole(place):
        return None
    # One that is only named may have been changed under another name, as by a function that it was given to.
    if verb == "reads" and (".__" in str(place) or not _can_be_copied(value)):
        return None
    return str(place), partial(rebuild.refill, *place, value, namespace)


def _setting(setter: Place) -> tuple[str, Callable[[], object]] | None:
    """Saves what a function such as `set_level` has set, if there is a `get_level` or an `is_level` to read it."""
    name = setter.steps[-1][1]
    for getter in (f"get{name[3:]}", f"is{name[3:]}") if name.startswith("set") else ():
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(setter.owner.get(), getter)()
            return str(setter), partial(rebuild.set_and_check, *setter.owner, name, getter, value)
    return None


def _leaves_a_change(mention: Mention) -> bool:
    """Tells whether a mention changes a library in a way that no reader of settings saves."""
    place = mention.place
    if mention.verb != "calls":
        return mention.verb == "changes" and not _is_saved_whole(place)
    if not place.steps or own_modules.is_own(place.module):
        return False
    if any(re.fullmatch(each, str(place)) for each in (*_SAVED_SETTERS, *library.known.saved_setters)):
        return False
    sets = is_setter(str(place.steps[-1][1])) or str(place) == "copyreg.pickle"
    if sets:
        return callable(place.get())
    return (mention.arguments > 0 and stores_an_argument(place.peek())) or changes_a_global(place.peek())


def _is_saved_whole(place: Place) -> bool:
    singletons = (
        vars(module).get(name) for module, names in library.in_use(library.known.singletons) for name in names
    )
    return place.module.startswith("logging") or any(each is place.peek() for each in filter(None, singletons))


def _is_container(value: object) -> bool:
    return any(type(value) is kind for kind in _CONTAINERS)


def _can_be_copied(container: Any) -> bool:
    """Tells whether a container holds plain data, or else something that a cell has put there."""
    items = list(container.values() if isinstance(container, dict) else container)
    try:
        marshal.dumps([list(container), items])
    except ValueError:
        return any(getattr(each, "__module__", None) == "__main__" for each in items)
    return True
