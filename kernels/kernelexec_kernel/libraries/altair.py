"""Altair, whose charts `vl_convert` draws."""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python import charts
from kernelexec_kernel.workers.python.library import Calls, Library
from kernelexec_kernel.workers.python.saving import rebuild


def _capture(altair: Any) -> None:
    original_save, transformers = altair.TopLevelMixin.save, altair.data_transformers
    mime_type = f"application/vnd.vegalite.{altair.SCHEMA_VERSION.split('.')[0]}+json"

    def represent(chart: Any, *_: Any, **__: Any) -> charts.Bundle:
        # The limit of 5,000 rows is there to keep notebook files small.
        with transformers.enable("default", max_rows=None):
            return {mime_type: chart.to_dict()}

    @functools.wraps(original_save)
    def save(chart: Any, fp: Any, *args: Any, **options: Any) -> None:
        original_save(chart, fp, *args, **options)
        if (charts.file_path(fp) or "").lower().endswith(".png"):
            charts.show_saved(represent(chart), fp)

    altair.TopLevelMixin._repr_mimebundle_, altair.TopLevelMixin.save = represent, save


def _settings(altair: Any) -> Calls:
    """Reads the data transformer, whose options have the limit on rows, and the theme."""
    chosen = {name: getattr(altair, name) for name in ("data_transformers", "theme") if hasattr(altair, name)}
    return [
        partial(rebuild.call, "altair", f"{name}.enable", each.active, **each.options)
        for name, each in chosen.items()
        if getattr(each, "active", "default") != "default" or getattr(each, "options", None)
    ]


LIBRARY = Library(
    patches={"altair": [_capture]},
    settings={"<Altair settings>": ("altair", _settings)},
    saved_setters={r"altair\..*"},
)
