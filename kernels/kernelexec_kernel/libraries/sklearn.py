"""scikit-learn."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.introspection import package_of
from kernelexec_kernel.workers.python.library import Library, Remedy
from kernelexec_kernel.workers.python.saving.reducers import objects
from kernelexec_kernel.workers.python.tracing.reach import Reach

_BYTES_PER_NODE = 64
_TREES = Remedy(
    timeout="Use fewer or smaller trees (n_estimators=, max_depth=), a sample, or HistGradientBoosting.",
    out_of_memory="Trees grow with the rows. Set min_samples_leaf= or max_depth=, or use HistGradientBoosting.",
)
_PAIRWISE = "This grows with the square of the rows. Fit it on a sample."


def _weigh_tree(tree: Any) -> int:
    return int(tree.node_count * _BYTES_PER_NODE + tree.value.nbytes)


def _contents(reach: Reach, estimator: Any) -> Iterable[object]:
    """Its parameters may be the session's own objects. Of what it has learnt, only the data that it keeps can be."""
    reach.objects.add(id(estimator))
    own = [each for name, each in vars(estimator).items() if not name.startswith("_") and not name.endswith("_")]
    learnt = [each for each in vars(estimator).values() if package_of(type(each)) in ("numpy", "pandas")]
    return [type(estimator), *own, *(each for each in learnt if hasattr(each, "shape"))]


LIBRARY = Library(
    contents={"sklearn.BaseEstimator": _contents},
    mutators={"sklearn.BaseEstimator": lambda method, _: method.startswith(("fit", "partial_fit", "set_"))},
    weights={"sklearn.Tree": _weigh_tree},
    remedies={
        **dict.fromkeys(("sklearn/ensemble/_forest", "sklearn/ensemble/_gb.", "sklearn/tree/"), _TREES),
        **dict.fromkeys(("sklearn/svm/_base", "sklearn/metrics/pairwise"), Remedy(_PAIRWISE, _PAIRWISE)),
        "sklearn/model_selection/_validation": Remedy(
            timeout="Use fewer folds or a cheaper model, or validate on a sample.",
            out_of_memory="Each job has its own model and copy of the data. Lower n_jobs=, or validate on a sample.",
        ),
        "sklearn/model_selection/_search": Remedy(
            timeout="Try fewer candidates and folds, or search on a sample.",
            out_of_memory="Each job has its own model and copy of the data. Lower n_jobs=, or search on a sample.",
        ),
    },
    reducers={"sklearn.Tree": objects.self_contained},
    settings={"<scikit-learn settings>": ("sklearn", lambda it: [partial(it.set_config, **it.get_config())])},
    saved_setters={r"sklearn\.set_config"},
)
