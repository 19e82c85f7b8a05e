"""The patches of other libraries fit the installed releases, and one that does not fit breaks nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import printed, run_ok

pytestmark = pytest.mark.slow

PATCHING = "from kernelexec_kernel.workers.python.compat import patching\n"


def test_every_patch_fits_its_library(session):
    code = "import importlib\nfor name in set(patching._patches) - {'torch'}: importlib.import_module(name)\n"
    run_ok(session, PATCHING + code, timeout=100)
    assert printed(session, "patching.skipped") == "[]"


@pytest.mark.executors("namespaces")
@pytest.mark.parametrize("name", ["altair", "plotly.basedatatypes", "sympy.interactive.printing"])
def test_a_release_that_has_none_of_the_patched_names_still_imports(session, name):
    for package in Path(*name.split(".")).parents[:-1]:
        session.write_file(package / "__init__.py", "")
    session.write_file(name.replace(".", "/") + ".py", "answer = 42")
    assert printed(session, f"import sys; sys.path.insert(0, '.'); import {name}; {name}.answer") == "42"
    assert printed(session, PATCHING + "{each.split(':')[0] for each in patching.skipped}") == repr({name})


@pytest.mark.executors("namespaces")
def test_extensions_keep_their_protections(session):
    code = """
import itertools, numpy
lines = [line.split() for line in open('/proc/self/maps')]
following = itertools.dropwhile(lambda words: '_multiarray_umath' not in words[-1], lines)
print([access for access, _ in itertools.groupby(words[1] for words in following)][:4])
"""
    assert printed(session, code) == subprocess.check_output([sys.executable, "-c", code], text=True).strip()
