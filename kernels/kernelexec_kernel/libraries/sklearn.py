"""scikit-learn."""

from __future__ import annotations

from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.library import Library, Remedy
from kernelexec_kernel.workers.python.saving.reducers import objects

_BYTES_PER_NODE = 64
_TREES = Remedy(
    timeout="Use fewer or smaller trees (n_estimators=, max_depth=), a sample, or HistGradientBoosting.",
    out_of_memory="Trees grow with the rows. Set min_samples_leaf= or max_depth=, or use HistGradientBoosting.",
)
_PAIRWISE = "This grows with the square of the rows. Fit it on a sample."


def _weigh_tree(tree: Any) -> int:
    return int(tree.node_count * _BYTES_PER_NODE + tree.value.nbytes)


LIBRARY = Library(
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
