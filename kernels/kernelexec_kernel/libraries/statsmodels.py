"""statsmodels, and patsy, which reads its formulas.

statsmodels drops what a formula has learnt, such as a column's mean or its categories, and learns it again on loading
from the frame and the variables as they are by then. It does so because patsy refuses to be pickled.
"""

from __future__ import annotations

import sys
from typing import Any

from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Library
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver
from kernelexec_kernel.workers.python.tracing.reach import Reach

_READER = "statsmodels.tools.data"


def _leave_polars_alone(statsmodels: Any) -> None:
    """statsmodels imports Polars just to know its tables. Polars' threads would rule out preloading and snapshots."""
    patching.without(_READER, "polars")


def _introduce_polars(polars: Any) -> None:
    if hasattr(reader := sys.modules.get(_READER), "_POLARS_TYPES"):
        vars(reader)["_POLARS_TYPES"] = polars.DataFrame, polars.Series


def _as_it_is(saver: Saver, value: Any) -> Any:
    """Reduces an object to its attributes, past its own hooks."""
    return rebuild.instance, (type(value), object), vars(value), None, None, rebuild.plain_setstate


def _design_matrix(saver: Saver, matrix: Any) -> Any:
    view = sys.modules["numpy"].ndarray.view
    return view, (matrix.__array__(), type(matrix)), vars(matrix), None, None, rebuild.setstate


def _past_refusal(saver: Saver, value: Any) -> Any:
    """Reduces one of patsy's objects that refuse to be pickled, and are plain for all that."""
    refuses = str(getattr(getattr(type(value), "__getstate__", None), "__module__", "")).startswith("patsy.")
    return _as_it_is(saver, value) if refuses else NotImplemented


LIBRARY = Library(
    patches={"statsmodels": [_leave_polars_alone], "polars": [_introduce_polars]},
    contents=dict.fromkeys(("statsmodels.ResultsWrapper", "statsmodels.Results"), Reach.leaf),
    reducers={"patsy.DesignMatrix": _design_matrix},
    plain_reducers={"statsmodels.ModelData": _as_it_is, "patsy": _past_refusal},
)
