"""ReportLab."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.library import Calls, Library
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver


def _pdf_font(saver: Saver, font: Any) -> Any:
    """Leaves out ReportLab's record of the unfinished documents that use a font, since they cannot be saved."""
    return rebuild.instance, (type(font), object), {**vars(font), "state": type(font.state)()}


def _pdf_fonts(metrics: Any) -> Calls:
    """Reads ReportLab's fonts, apart from the standard ones, which it registers as they are used."""
    own = {name: font for name, font in metrics._fonts.items() if name not in metrics.standardFonts}
    if not own:
        return []
    # One font may be registered under several names, which `registerFont` cannot be given.
    tables = [(metrics.__name__, "_fonts", own), (metrics.__name__, "_dynFaceNames", metrics._dynFaceNames)]
    if families := sys.modules.get("reportlab.lib.fonts"):
        tables += [(families.__name__, name, getattr(families, name)) for name in ("_tt2ps_map", "_ps2tt_map")]
    return [partial(rebuild.call, module, f"{name}.update", entries) for module, name, entries in tables]


LIBRARY = Library(
    plain_reducers={"reportlab.TTFont": _pdf_font},
    settings={"<ReportLab fonts>": ("reportlab.pdfbase.pdfmetrics", _pdf_fonts)},
    saved_setters={r"reportlab\..*"},
)
