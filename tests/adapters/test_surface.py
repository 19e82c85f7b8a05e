"""The manual names exactly what the adapters export."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import kernelexec.adapters


@pytest.mark.slow
def test_the_manual_lists_each_adapters_names():
    page = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
    table = page.partition("| Module of `kernelexec.adapters` |")[2].partition("\n\n")[0]
    documented = {
        module: set(re.findall(r"`(\w+)`", names))
        for modules, names in re.findall(r"^\| (.+?) \| (.+) \|$", table, re.M)
        for module in re.findall(r"`(\w+)`", modules)
    }
    shared = {"tool", "conversations", "graph_runs", "call_order"}
    modules = {each.name for each in pkgutil.iter_modules(kernelexec.adapters.__path__)} - shared
    assert documented == {name: set(importlib.import_module(f"kernelexec.adapters.{name}").__all__) for name in modules}
