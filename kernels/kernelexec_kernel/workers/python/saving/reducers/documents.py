"""Documents and figures, and the parts of them that variables refer to."""

from __future__ import annotations

import operator
import sys
from typing import Any

from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver, Table

# Each of these libraries gives elements its own classes, if it does the parsing.
_XML_PARSERS = {"docx": ("docx.oxml", "parse_xml"), "pptx": ("pptx.oxml", "parse_xml")}


class _Children:
    """Loads as the list of an XML element's children. To find each of them from its parent would be slow."""

    def __init__(self, parent: Any) -> None:
        self._parent = parent
        self.positions = {child: at for at, child in enumerate(parent.iterchildren())}

    def __reduce__(self) -> Any:
        return list, (self._parent,)


def _xml_element(saver: Saver, element: Any) -> Any:
    """Reduces an XML element, of which Word documents and presentations are made."""
    parent, origin = element.getparent(), type(element).__module__
    if parent is not None:
        if parent not in saver.seen:
            saver.seen[parent] = _Children(parent)
        return operator.getitem, (saver.seen[parent], saver.seen[parent].positions[element])
    parser = _XML_PARSERS.get(origin.partition(".")[0])
    if origin.startswith("lxml.html"):
        if element.tag != "html":  # The HTML parser would wrap it.
            return NotImplemented
        return rebuild.call, ("lxml.html", "document_fromstring", sys.modules["lxml.html"].tostring(element))
    if parser or origin == "lxml.etree":
        text = sys.modules["lxml.etree"].tostring(element, with_tail=False)
        return rebuild.call, (*(parser or ("lxml.etree", "fromstring")), text)
    return NotImplemented


def _pdf_font(saver: Saver, font: Any) -> Any:
    """Leaves out ReportLab's record of the unfinished documents that use a font, since they cannot be saved."""
    return rebuild.instance, (type(font), object), {**vars(font), "state": type(font.state)()}


def _plotly_part(saver: Saver, part: Any) -> Any:
    """Reduces a trace, or a part of a layout, which Plotly would cut off from its figure."""
    parent = part.parent
    name = "data" if getattr(part, "_trace_ind", None) is not None else part.plotly_name
    held = getattr(parent, name, None)
    if held is part:
        return getattr, (parent, name)
    places = [at for at, each in enumerate(held) if each is part] if isinstance(held, tuple) else []
    return (operator.getitem, (parent, (name, places[0]))) if places else NotImplemented


def _soup_element(saver: Saver, element: Any) -> Any:
    """Names an element of a Beautiful Soup, which saves a document as text and parses it again."""
    if getattr(element, "parent", None) is not None:
        saver.note("holds a copy of a Beautiful Soup element, so changes to it no longer reach its document")
    return NotImplemented


EXACT: Table = {
    "lxml._ElementTree": lambda saver, tree: (operator.methodcaller("getroottree"), (tree.getroot(),)),
}
INHERITED: Table = {
    "lxml._Element": _xml_element,
    "reportlab.TTFont": _pdf_font,
    "plotly.BasePlotlyType": _plotly_part,
    "bs4.Tag": _soup_element,
}
