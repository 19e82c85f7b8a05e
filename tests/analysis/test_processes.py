"""Pools, event loops and compilers with code from cells, on every kind of executor."""

import pytest

from support import printed, run_ok

DEFINITIONS = """
import dataclasses, multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor
offset, rate = None, 2
@dataclasses.dataclass
class Point:
    x: int
def start(value):
    global offset
    offset = value
def scale(x): return x * rate
def move(point): return Point(scale(point.x) + offset)
"""
METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_runs_functions_and_classes_from_cells(session, method):
    run_ok(session, DEFINITIONS)
    code = f"with ProcessPoolExecutor(1, mp.get_context({method!r}), start, (100,)) as pool:\n"
    assert printed(session, code + "    print(list(pool.map(move, [Point(1)])) == [Point(102)])") == "True"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_outlives_its_cell_runs_the_current_code(session, method):
    run_ok(session, DEFINITIONS + f"pool = mp.get_context({method!r}).Pool(1, start, (100,)); pool.map(scale, [1])")
    assert printed(session, "rate = 3\ndef scale(x): return -x * rate + offset\npool.map(scale, [1])") == "[97]"


def test_a_fork_server_starts_again_after_an_undo(session):
    use = "with mp.get_context('forkserver').Pool(1) as pool: print(pool.map(scale, [4]))"
    run_ok(session, DEFINITIONS + use)
    run_ok(session, "rate = 0")
    session.undo()
    assert printed(session, use) == "[8]"


def test_await_and_asyncio_run_share_a_cell(session):
    code = "import asyncio\nasync def one(): return 1\n(await one()) + asyncio.run(one()) + (await asyncio.sleep(0, 1))"
    assert printed(session, code) == "3"


def test_a_function_has_a_source_file_and_tracebacks_do_not_show_its_folder(session):
    run_ok(session, "import inspect\ndef fail(): 1 / 0")
    assert "def fail" in printed(session, "print(open(inspect.getsourcefile(fail)).read())")
    assert 'File "<cell 1>", line 2, in fail' in session.run("fail()").errors


@pytest.mark.slow
def test_numba_caches_a_function_from_a_cell(session):
    assert printed(session, "import numba\n@numba.njit(cache=True)\ndef add(a, b): return a + b\nadd(1, 2)") == "3"
