"""Formulas, and models that were made from one, which their libraries would work out again on loading.

statsmodels drops what a formula has learnt, such as a column's mean or its categories, and learns it again on loading
from the frame and the variables as they are by then. It does so because patsy refuses to be pickled.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver, Table

# Other classes have constructors of their own.
_PLAIN_EXPRESSIONS = (
    *(f"sympy.core.{name}" for name in ("add", "mul", "power", "relational")),
    *(f"sympy.functions.elementary.{name}" for name in ("trigonometric", "exponential")),
)


def refuses_pickling(kind: type) -> bool:
    """Tells whether a class is one of patsy's, whose instances are plain objects for all that."""
    return str(getattr(getattr(kind, "__getstate__", None), "__module__", "")).startswith("patsy.")


def as_it_is(saver: Saver, value: Any) -> Any:
    """Reduces an object to its attributes, past its own hooks."""
    return rebuild.instance, (type(value), object), vars(value), None, None, rebuild.plain_setstate


def _design_matrix(saver: Saver, matrix: Any) -> Any:
    view = sys.modules["numpy"].ndarray.view
    return view, (matrix.__array__(), type(matrix)), vars(matrix), None, None, rebuild.setstate


def _expression(saver: Saver, value: Any) -> Any:
    """Keeps SymPy from simplifying what a cell holds in another form, such as the result of `factor`."""
    kind: Any = type(value)
    if not str(kind.__module__).startswith(_PLAIN_EXPRESSIONS):
        return NotImplemented
    return functools.partial(kind, evaluate=False), value.args


EXACT: Table = {"patsy.DesignMatrix": _design_matrix}
INHERITED: Table = {
    "statsmodels.ModelData": as_it_is,
    **{f"sympy.{kind}": _expression for kind in ("Add", "Mul", "Pow", "Relational", "Function")},
}
