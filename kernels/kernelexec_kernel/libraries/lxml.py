"""lxml, of whose elements python-docx and python-pptx make their documents."""

from __future__ import annotations

import operator
import sys
from typing import Any

from kernelexec_kernel.workers.python.library import Library
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver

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


def _tree(saver: Saver, tree: Any) -> Any:
    return operator.methodcaller("getroottree"), (tree.getroot(),)


LIBRARY = Library(plain_reducers={"lxml._Element": _xml_element, "lxml._ElementTree": _tree})
