"""SymPy."""

from __future__ import annotations

import functools
from typing import Any

from kernelexec_kernel.workers.python.library import Library
from kernelexec_kernel.workers.python.saving import registering_calls
from kernelexec_kernel.workers.python.saving.reducers import Saver

# Other classes have constructors of their own.
_PLAIN_EXPRESSIONS = (
    *(f"sympy.core.{name}" for name in ("add", "mul", "power", "relational")),
    *(f"sympy.functions.elementary.{name}" for name in ("trigonometric", "exponential")),
)


def _expression(saver: Saver, value: Any) -> Any:
    """Keeps SymPy from simplifying what a cell holds in another form, such as the result of `factor`."""
    kind: Any = type(value)
    if not str(kind.__module__).startswith(_PLAIN_EXPRESSIONS):
        return NotImplemented
    return functools.partial(kind, evaluate=False), value.args


def _never_draw_values(printing: Any) -> None:
    """Has SymPy use MathJax. After `init_printing()` it would make a picture of every number and list."""
    original = printing.init_printing

    @functools.wraps(original)
    def init_printing(*args: Any, **options: Any) -> Any:
        if len(args) < 4 and options.get("use_latex") is not False:
            options["use_latex"] = "mathjax"
        return original(*args, **options)

    printing.init_printing = init_printing


LIBRARY = Library(
    patches={"sympy.interactive.printing": [_never_draw_values, registering_calls.watching("init_printing")]},
    plain_reducers={f"sympy.{kind}": _expression for kind in ("Add", "Mul", "Pow", "Relational", "Function")},
    settings={"<SymPy printing>": ("sympy.interactive.printing", registering_calls.made_to)},
    saved_setters={r"sympy\..*init_printing"},
)
