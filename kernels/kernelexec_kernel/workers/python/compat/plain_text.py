"""Keeps to text the libraries that would draw progress bars as widgets, or numbers as pictures, in a notebook."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from kernelexec_kernel.workers.python.compat import patching


def install() -> None:
    patching.after_import("tqdm.notebook", _use_text_bars)
    patching.after_import("rich.console", _use_text_console)
    patching.after_import("sympy.interactive.printing", _never_draw_values)


def _use_text_bars(notebook: Any) -> None:
    text = importlib.import_module("tqdm.std")

    class tqdm(text.tqdm):  # type: ignore[name-defined,misc]
        def __init__(self, *args: Any, display: bool = True, **options: Any) -> None:
            super().__init__(*args, **options)

    notebook.tqdm = notebook.tqdm_notebook = tqdm


def _use_text_console(console: Any) -> None:
    """Keeps rich to text. In a notebook it draws progress bars in a widget, and clears the output at each step."""
    console._is_jupyter = lambda: False


def _never_draw_values(printing: Any) -> None:
    """Has SymPy use MathJax. After `init_printing()` it would make a picture of every number and list."""
    original = printing.init_printing

    @functools.wraps(original)
    def init_printing(*args: Any, **options: Any) -> Any:
        if len(args) < 4 and options.get("use_latex") is not False:
            options["use_latex"] = "mathjax"
        return original(*args, **options)

    printing.init_printing = init_printing
