"""After a move to another version of Python, the data loads and only what cannot is named."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HOST = """
import json, sys
from kernelexec import BuiltInCodeExecutor
with BuiltInCodeExecutor(state_dir=sys.argv[1], preload=[]) as executor:
    results = [executor.session("s").run(code) for code in sys.argv[2:]]
    print(json.dumps([[each.output + each.errors, each.notices] for each in results]))
"""
# This marks the file as another version's, so that the test means something with one interpreter too.
DISGUISE = "from kernelexec_kernel.workers.python.saving import statefile as _; _._PYTHON = '3.99'; del _"
MAKE = """
import collections, dataclasses, enum, functools, pathlib, typing, numpy as np, pandas as pd
frame = pd.DataFrame({"when": pd.date_range("2026-01-01", periods=2, tz="UTC"), "kind": pd.Categorical(list("ab"))})
data = {"grid": np.arange(3), "path": pathlib.Path("a"), "names": {"x"}}

@dataclasses.dataclass(frozen=True, order=True)
class Order:
    total: float
    tags: list = dataclasses.field(default_factory=list, compare=False)
    def __post_init__(self): self.tags.append("seen")
    @property
    def doubled(self): return [2 * self.total for _ in "a"][0]

class Pair(typing.NamedTuple):
    left: int
    right: int = 2

class Colour(enum.Enum):
    RED = 1

class Child(collections.Counter):
    def total(self): return super().total() + 1

def adder(n):
    return functools.lru_cache(lambda m: n + m)

order, pair, add, first, second = Order(1.5), Pair(1), adder(3), lambda: "first", lambda: "second"
exec("def hidden(): return 1")
"""
CHECK = """
print(frame.kind.dtype, frame.when.dt.tz, data["grid"].sum(), data["path"], order, order.doubled, Order(2) > order)
print(Order(2).tags, pair._replace(left=5), type(pair._replace()) is Pair is type(Pair(0)), Colour(1))
print(Child("aa").total(), add(4), first(), second())
"""
EXPECTED = """category UTC 3 a Order(total=1.5, tags=['seen']) 3.0 True
['seen'] Pair(left=5, right=2) True Colour.RED
3 7 first second
"""
NEWEST = Path(__file__).parents[2] / ".ci/tools/newest/bin/python"


def run(python, state, *cells):
    return json.loads(subprocess.run([python, "-c", HOST, state, *cells], capture_output=True, check=True).stdout)


@pytest.mark.parametrize("later", ["same", "newest"])
def test_data_and_what_cells_defined_come_back(tmp_path, later):
    if later == "newest" and not os.path.exists(NEWEST):
        pytest.skip("needs the newest Python, which .ci/run installs")
    assert run(sys.executable, tmp_path, MAKE, DISGUISE) == [["", []]] * 2
    (output, notices), (error, _) = run(NEWEST if later == "newest" else sys.executable, tmp_path, CHECK, "hidden()")
    assert output == EXPECTED
    assert notices == [
        "`hidden` holds code (hidden) that Python 3.99 compiled, and that has no source. Define it again."
    ]
    assert "RuntimeError" in error and "Define it again" in error
