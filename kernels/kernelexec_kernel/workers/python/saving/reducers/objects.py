"""Parts of the language and of its standard library."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import gc
import marshal
import operator
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.workers.python.compat import random_state
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Reducer, Reducers, Saver

_CONTAINERS = (collections.defaultdict, collections.OrderedDict, collections.deque, dict, list, set)
_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def _cell(saver: Saver, cell: Any) -> Any:
    contents = {}
    with contextlib.suppress(ValueError):
        contents["cell_contents"] = cell.cell_contents
    return rebuild.cell, (), contents, None, None, rebuild.setstate


def _cached(saver: Saver, function: Any) -> Any:
    module = getattr(function, "__module__", "__main__")
    if module != "__main__" and getattr(sys.modules.get(module), function.__qualname__, None) is function:
        return NotImplemented
    if function.cache_info().currsize:
        saver.note("holds a cached function, which will compute its results again")
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return rebuild.cached, (function.__wrapped__, function.cache_parameters()), attributes


def _container(saver: Saver, value: Any) -> Any:
    """Reduces a container's subclass, whose `__init__` or `__setitem__` pickle would misuse, or drop its attributes."""
    kind = type(value)
    base = next(each for each in _CONTAINERS if issubclass(kind, each))
    own = [each for each in kind.__mro__ if each not in base.__mro__ and each is not collections.Counter]
    if not own or not all(map(_leaves_pickling_to_its_base, own)):
        return NotImplemented
    untyped: Any = base
    items = dict(untyped.items(value)) if issubclass(base, dict) else list(untyped.__iter__(value))
    arguments = (value.default_factory,) if base is collections.defaultdict else ()
    if base is collections.deque:
        arguments = ((), value.maxlen)  # type: ignore[assignment]
    state = (base, arguments, items, getattr(value, "__dict__", None))
    return rebuild.instance, (kind, base), state, None, None, rebuild.container_setstate


def _leaves_pickling_to_its_base(kind: type) -> bool:
    is_written_in_python = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_written_in_python and not any(vars(kind).get(name) for name in (*_PICKLING_HOOKS, "__slots__"))


def forwards_attributes(kind: type) -> bool:
    """Tells whether a class has a `__getattr__`, and leaves it to pickle to make its instances and set their state."""
    own = {name for each in kind.__mro__[:-1] for name in vars(each)}
    if "__getattr__" not in own or own & {"__reduce__", "__reduce_ex__", "__setstate__"}:
        return False
    is_registered = any(kind is each for each in copyreg.dispatch_table)
    return not (is_registered or issubclass(kind, (type, types.ModuleType)))


def forwarding_object(saver: Saver, value: Any) -> Any:
    """Keeps pickle from asking the empty object for `__setstate__`, on which its `__getattr__` would recurse."""
    return (*object.__reduce_ex__(value, 5), rebuild.plain_setstate)


def _exception(saver: Saver, error: Any) -> Any:
    """Reduces an exception. pickle would call a custom `__init__` with the arguments that it gave to its base class."""
    kind: Any = type(error)
    if isinstance(kind.__init__, types.FunctionType) and kind.__reduce__ is BaseException.__reduce__:
        return rebuild.instance, (kind, BaseException), {**vars(error), "args": error.args}
    return NotImplemented


def _dict_view(saver: Saver, view: Any) -> Any:
    """Reduces a dict's view, which cloudpickle would cut off from its dict."""
    (mapping,) = gc.get_referents(view)
    return operator.methodcaller(type(view).__name__.rpartition("_")[2]), (mapping,)


def _lock(saver: Saver, lock: Any) -> Any:
    if not repr(lock).startswith("<unlocked"):  # An `RLock` has no other way to tell before Python 3.14.
        raise pickle.PicklingError("it holds a lock that is in use")
    return rebuild.call, ("threading", "Lock" if isinstance(lock, type(threading.Lock())) else "RLock")


def _unless_running(is_running: Callable[[Any], bool], what: str) -> Reducer:
    """Returns a reducer for the handle of some work, which would come back without the work."""

    def reducer(saver: Saver, value: Any) -> Any:
        if is_running(value):
            raise pickle.PicklingError(f"{what} cannot be saved")
        return NotImplemented

    return reducer


def _match(saver: Saver, match: Any) -> Any:
    for method, start in (("search", match.pos), ("match", match.start()), ("fullmatch", match.start())):
        again = getattr(match.re, method)(match.string, start, match.endpos)
        if again and again.regs == match.regs:
            return getattr(match.re, method), (match.string, start, match.endpos)
    return NotImplemented


def _generator(saver: Saver, generator: Any) -> Any:
    if not random_state.is_unseeded(generator):
        return NotImplemented
    return random.Random, (), generator.getstate(), None, None, rebuild.unseeded_setstate


def _typed_array(saver: Saver, value: Any) -> Any:
    return rebuild.typed_array, (value.typecode, saver.file.add_blob([value], len(value) * value.itemsize))


def self_contained(saver: Saver, value: Any) -> Any:
    """Pickles apart a value that copies its state, which the shared memo would otherwise keep beside it."""
    try:
        content = pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):  # A cell has hung something of its own on it.
        return NotImplemented
    return rebuild.unpickled, (saver.file.add_blob([content], len(content)),)


FOR_SAVES: Reducers = {"random.Random": _generator, "array.array": _typed_array}
"""These need a state file, or keep what only a saved session needs."""

EXACT: Reducers = {
    "builtins.cell": _cell,
    # cloudpickle would drop the file name, by which tracebacks find the cell.
    "builtins.code": lambda saver, code: (marshal.loads, (marshal.dumps(code),)),
    **{f"builtins.{kind}_{part}": _dict_view for kind in ("dict", "odict") for part in ("keys", "values", "items")},
    "functools._lru_cache_wrapper": _cached,
    "functools.cached_property": lambda saver, it: (functools.cached_property, (it.func,), {"attrname": it.attrname}),
    "typing.NewType": lambda saver, it: (type(it), (it.__name__, it.__supertype__), vars(it)),
    "_thread.lock": _lock,
    "_thread.RLock": _lock,
    "re.Match": _match,
    "weakref.WeakKeyDictionary": lambda saver, it: (type(it), (), None, None, iter(list(it.items()))),
}
INHERITED: Reducers = {
    **dict.fromkeys(("builtins.dict", "builtins.list", "builtins.set", "collections.deque"), _container),
    "builtins.BaseException": _exception,
    "threading.Thread": _unless_running(lambda thread: True, "a thread"),
    "subprocess.Popen": _unless_running(lambda child: child.returncode is None, "a running process"),
    "concurrent.Future": _unless_running(lambda future: future._state in ("PENDING", "RUNNING"), "a running task"),
}
