"""A slow unpickler that carries on past objects that fail to load, and knows which others contain them."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable, Collection
from typing import Any

from kernelexec_kernel.workers.python.saving import moved
from kernelexec_kernel.workers.python.saving.losses import explain
from kernelexec_kernel.workers.python.saving.other_python import Translator

_MARKED = 0  # The operands are all that follows the last mark.
_ATOMS = (type(None), bool, int, float, str, bytes)
# How many operands each opcode takes: to make an object, or to fill the one below them.
_MAKERS = {"TUPLE": _MARKED, "FROZENSET": _MARKED, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAKERS.update(REDUCE=2, NEWOBJ=2, NEWOBJ_EX=3, STACK_GLOBAL=2)
_FILLERS = {"APPENDS": _MARKED, "SETITEMS": _MARKED, "ADDITEMS": _MARKED, "APPEND": 1, "SETITEM": 2, "BUILD": 1}
_Base: Any = pickle._Unpickler


class Globals:
    """Gives an unpickler what a pickle refers to and does not hold."""

    namespace: dict[str, Any]
    translator: Translator | None = None

    def persistent_load(self, pid: Any) -> Any:
        return self.namespace

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(*moved.present_name(module, name))  # type: ignore[misc]
        return self.translator.replace(module, name, found) if self.translator else found


class Salvager(Globals, _Base):  # type: ignore[misc]
    def __init__(
        self, file: Any, fatal: Collection[int] = (), before_step: Callable[[int], None] = lambda step: None
    ) -> None:
        """Steps count from 1. Those in `fatal` fail without being tried."""
        super().__init__(file)
        self._fatal = fatal
        self._before_step = before_step
        self._steps = 0
        self.dispatch = dict(_Base.dispatch)
        for name, count in {**_MAKERS, **_FILLERS}.items():
            self.dispatch[getattr(pickle, name)[0]] = lambda _, name=name, count=count: self._step(name, count)
        self._faults: dict[int, str] = {}
        self._holders: dict[int, list[Any]] = collections.defaultdict(list)
        self._alive: list[Any] = []  # So that no id is used twice.

    def fault(self, value: Any) -> str | None:
        return self._faults.get(id(value))

    def _step(self, opcode: str, count: int) -> None:
        fills = opcode in _FILLERS
        below = self.stack if count else self.metastack[-1]  # type: ignore[has-type]
        depth, marks = len(below) - count, len(self.metastack) - (not count)
        operands = self.stack[-count:]  # type: ignore[has-type]
        inputs = [below[depth - 1], *operands] if fills else operands
        reason = next(filter(None, map(self.fault, inputs)), None)
        self._steps += 1
        if self._steps in self._fatal:
            reason = "it crashed the kernel"
        if reason is None:
            self._before_step(self._steps)
            try:
                _Base.dispatch[getattr(pickle, opcode)[0]](self)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                reason = explain(error)
        if reason is not None:
            del below[depth:], self.metastack[marks:]
            self.stack, self.append = below, below.append
            if not fills:
                below.append(object())
        self._record(below[-1], operands, reason)
        if opcode == "TUPLE2" and len(below) > 1 and _is_state_setter(below[-2]):
            self._record(operands[0], operands[1:], self.fault(operands[1]))
        elif opcode == "REDUCE" and _is_state_setter(operands[0]) and type(operands[1]) is tuple:
            self._record(operands[1][0], [], reason)

    def _record(self, holder: Any, parts: list[Any], reason: str | None) -> None:
        """Records an object's parts.

        One may turn out faulty after its holder is complete, when the two form a cycle.
        """
        if type(holder) in _ATOMS:
            return
        for part in parts:
            if type(part) not in _ATOMS:
                self._alive.append(part)
                self._holders[id(part)].append(holder)
        pending = [holder]
        while reason and pending:
            each = pending.pop()
            if id(each) not in self._faults:
                self._alive.append(each)
                self._faults[id(each)] = reason
                pending += self._holders.pop(id(each), ())


def _is_state_setter(value: Any) -> bool:
    """Tells whether a call changes its first argument, so that its result is dropped."""
    return type(value) is type(_is_state_setter) and value.__name__.endswith("setstate")
