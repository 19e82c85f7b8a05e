"""A namespace is saved in one process and loaded in another, in a workspace that has moved."""

import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from kernelexec_kernel.libraries import plotly
from kernelexec_kernel.workers.python.saving.salvage import Salvager

pytestmark = pytest.mark.slow

DRIVER = """
import json, os, sys
from IPython.core.interactiveshell import InteractiveShell
from kernelexec_kernel.workers.python import library, saving
action, request, before, after = json.loads(sys.argv[1])
shell = InteractiveShell.instance()
library.load()
saving.remember_start({})
shell.run_cell(before, store_history=True).raise_error()
reply = saving.HANDLERS[action](shell, request)
shell.run_cell(after).raise_error()
print(json.dumps(reply), flush=True)
os._exit(0)  # Closing a DuckDB connection crashes a forked process.
"""


@pytest.fixture
def call(tmp_path):
    def call(action, before="", after="", skip=()):
        if action == "load" and (tmp_path / "save").exists():
            (tmp_path / "save").rename(tmp_path / "load")
        (tmp_path / action).mkdir(exist_ok=True)
        job = json.dumps([action, {"path": str(tmp_path / "state"), "skip": skip}, before, after])
        command = [sys.executable, "-c", DRIVER, job]
        environment = {"IPYTHONDIR": str(tmp_path / "ipython")}
        done = subprocess.run(
            command, cwd=tmp_path / action, env=environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stdout + done.stderr
        reply = json.loads(done.stdout.splitlines()[-1])
        call.notices = reply.get("notices")
        return reply.get("refusal") or {each["name"] for each in reply["unsaved"]}

    return call


def test_code_and_process_state_come_back(call):
    code = """
import dataclasses, enum, functools, collections, linecache, os, sys, random, sqlite3, threading, xml.dom.minidom
with open('mine.py', 'w') as f: f.write('x = 1')
import mine
k = 1; a = _b = [1]; gen = (i for i in a); lock = threading.Lock(); lock.acquire()
log = open('log', 'w')
def get(): return k if k else gen
def pair():
    n = 0
    def up():
        nonlocal n; n += 1
    return up, lambda: n
up, read = pair()
@functools.lru_cache(5)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@dataclasses.dataclass
class Point:
    x: list = dataclasses.field(default_factory=list)
    @functools.cached_property
    def size(self): return super().__hash__ and k
class Planet(enum.Enum):
    EARTH = (1, 2)
    def __init__(self, mass, radius): self.mass = mass
Row = collections.namedtuple('Row', 'x'); things = Point(), Planet.EARTH, Row(1)
memory, disk = sqlite3.connect(':memory:'), sqlite3.connect('d.db')
for db in memory, disk: db.execute('create table t(x)'); db.execute('insert into t values (1)')
disk.commit(); os.mkdir('sub'); os.chdir('sub'); sys.path.append(os.getcwd()); os.environ['HERE'] = os.getcwd()
random.seed(1)
"""
    check = """
k = 2; up()
assert (get(), read(), fib(10), mine.x) == (2, 1, 55, 1) and a is _b
assert f.closed and f.name == 'mine.py' and xml.dom.minidom
assert things == (Point(), Planet.EARTH, Row(1)) and things[0].size == 2 and things[1].mass == 1
assert os.getcwd().endswith('load/sub') and os.getcwd() == sys.path[-1] == os.environ['HERE']
assert random.random() == random.Random(1).random()
assert 'def get' in ''.join(linecache.getlines(get.__code__.co_filename)), (get.__code__, list(linecache.cache))
assert [db.execute('select * from t').fetchall() for db in (memory, disk)] == [[(1,)]] * 2
"""
    assert call("save", code, "assert next(gen) == 1") == {"gen", "lock"}
    assert call("load", after=check) == {"gen", "lock"}


def test_a_path_that_cannot_be_updated_is_named(call):
    call("save", "import os, pathlib; whole = os.getcwd(); paths = [pathlib.Path(whole)]; texts = {1: whole + '/a'}")
    call("load", after="assert whole == str(paths[0]) == os.getcwd()")
    assert call.notices == ["This session's folders have new paths, and the old ones are still inside `texts`."]


def test_a_file_that_names_functions_which_have_moved_loads(call, tmp_path):
    (tmp_path / "state").write_bytes(gzip.decompress(Path(__file__).with_name("moved-names.state.gz").read_bytes()))
    check = """
assert (grid.sum(), view[0], things[0], polar['n'][0], frame.s[0]) == (15, 2, [1], 2, 'a')
assert lite.execute('select * from t').fetchall() == [(3,)] and rng.random() < 1
query = "SELECT *, getvariable('v'), current_setting('default_order') FROM t, w, temp.frame"
assert duck.sql(query).fetchall() == [(4, 5, 'a', 6, 'DESC')]
assert all(map(callable, (tqdm, init_notebook_mode, svg_to_png)))
"""
    assert call("load", after=check) == set()


def test_plotly_functions_that_an_earlier_release_saved_by_name_load():
    for old, new in {"show_plotly": "show", "plotly_to_image": "to_image", "plotly_write_image": "write_image"}.items():
        saved = f"ckernelexec_kernel.workers.python.charts.web\n{old}\n.".encode()
        assert Salvager(io.BytesIO(saved)).load() is getattr(plotly, new)


def test_data_is_saved_from_a_forked_process(call):
    code = """
import os, signal, datetime, duckdb, numpy as np, pandas as pd, polars as pl, matplotlib as mpl
from sklearn.linear_model import LinearRegression
def make():
    part = pl.DataFrame({'n': [1, None], 's': ['a', 'b'], 'l': [[1], []], 'd': [{'x': 'y'}] * 2,
                         't': [datetime.datetime(2020, 1, 1)] * 2})
    part = part.with_columns(c=pl.col('s').cast(pl.Categorical), e=pl.col('s').cast(pl.Enum(['b', 'a'])))
    return pl.concat([part] * 3, rechunk=False)
frame = make(); empty = frame.clear(); frame.group_by('s').len(); duck = duckdb.connect()
array = np.asfortranarray(np.ones((300, 300))); df = pd.DataFrame({'a': [1, 2]})
model = LinearRegression().fit([[0], [1]], [0, 2])
np.random.seed(1); pd.set_option('display.max_rows', 7); mpl.rcParams['font.size'] = 3
if os.fork(): os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
import faulthandler; faulthandler.enable(); faulthandler.dump_traceback_later(15, exit=True)
"""
    check = """
array[0] = 2; df.loc[0, 'a'] = 5
assert frame.equals(make()) and frame.schema == make().schema == empty.schema and round(model.predict([[2]])[0]) == 4
assert np.random.rand() == np.random.RandomState(1).rand()
assert (pd.get_option('display.max_rows'), mpl.rcParams['font.size']) == (7, 3)
"""
    assert call("save", code) == set()
    assert call("load", after=check) == set()


def test_a_variable_that_fails_to_load_costs_only_what_contains_it(call):
    code = """
import os
with open('gone.py', 'w') as f: f.write('x = 1')
import gone; os.remove('gone.py')
class Bad:
    def __setstate__(self, state): raise ValueError('no')
bad = [[], Bad(), {'shared': 1}]; bad[1].x = 1; bad[0].append(bad)
inner, shared, holder = bad[0], bad[2], {'it': bad[1]}
def default(x=gone): pass
class Holds: it = gone
held = Holds(); last = [shared, Bad]
"""
    assert call("save", code) == set()
    lost = call("load", after="assert last == [{'shared': 1}, Bad] and last[0] is shared and 'bad' not in globals()")
    assert lost == {"gone", "bad", "inner", "holder", "default", "Holds", "held"}


def test_stalled_and_skipped_variables_cost_only_themselves(call):
    code = """
import time
from kernelexec_kernel.workers.python.saving import writing
writing.STALL_SECONDS = 1
class Slow:
    def __reduce__(self): time.sleep(30)
slow = Slow(); skipped = kept = 1
"""
    assert call("save", code, skip=["skipped"]) == {"slow", "skipped"}
    call("load", after="assert kept == 1")
