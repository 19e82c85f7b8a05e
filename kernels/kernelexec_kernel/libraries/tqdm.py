"""tqdm."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.library import Calls, Library

_PANDAS_CLASSES = ("DataFrameGroupBy", "SeriesGroupBy", "Rolling", "Expanding")


def _use_text_bars(notebook: Any) -> None:
    """Keeps the bars to text. In a notebook they would be widgets."""
    text = importlib.import_module("tqdm.std")

    class tqdm(text.tqdm):  # type: ignore[name-defined,misc]
        def __init__(self, *args: Any, display: bool = True, **options: Any) -> None:
            super().__init__(*args, **options)

    notebook.tqdm = notebook.tqdm_notebook = tqdm


def _progress_methods(pandas: Any) -> Calls:
    """Reads the methods that `tqdm.pandas()` adds."""
    if not hasattr(pandas.DataFrame, "progress_apply"):
        return []
    kinds = [pandas.DataFrame, pandas.Series, *(getattr(pandas.api.typing, name) for name in _PANDAS_CLASSES)]
    added = ((kind, name) for kind in kinds for name in dir(kind) if name.startswith("progress_"))
    return [partial(setattr, kind, name, getattr(kind, name)) for kind, name in added]


LIBRARY = Library(
    patches={"tqdm.notebook": [_use_text_bars]},
    settings={"<tqdm's pandas methods>": ("pandas", _progress_methods)},
    saved_setters={r"tqdm\..*pandas"},
    helper_threads={"tqdm"},
)
