"""After a wake a value is what it was, or a notice names it."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec import BuiltInCodeExecutor
from kernelexec_kernel.workers.python.saving import set_order
from support import cases, printed, run_ok

pytestmark = pytest.mark.slow

ELEMENTS = st.integers(-9, 9) | st.integers() | st.text(max_size=3) | st.tuples(st.floats(allow_nan=False))


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with BuiltInCodeExecutor(state_dir=tmp_path_factory.mktemp("state"), timeout=120) as opened:
        yield opened


def assert_same_after_waking(session, probe, **options):
    before = printed(session, probe, **options)
    for _ in range(2):
        assert session.hibernate() == []
        result = run_ok(session, probe, **options)
        assert (result.output.strip(), result.notices) == (before, [])


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
def test_a_formula_keeps_what_it_learnt_from_data_that_has_changed(session, engine):
    run_ok(
        session,
        f"""
import numpy as np, pandas as pd, patsy, statsmodels.formula, statsmodels.formula.api as smf
statsmodels.formula.options.formula_engine = {engine!r}
df = pd.DataFrame({{'x': np.arange(12.) ** 1.5, 'g': list('abc') * 4, 'y': np.arange(12.) ** 2 % 17}})
new = df[3:6].copy()
def half(x): return x / 2
models = [smf.ols(f'y ~ {{terms}}', df).fit() for terms in ('center(x) + C(g)', 'bs(x, df=4)', 'scale(x):g')]
if {engine == "patsy"}: models.append(smf.ols('y ~ half(x)', df).fit())
models.append(smf.poisson('y ~ center(x) + C(g, Sum)', df).fit(disp=False))
design = patsy.dmatrix('standardize(x) + g', df)
df['x'] *= 100; del df['g']
""",
    )
    probe = "print([each.predict(new).tolist() for each in models], patsy.dmatrix(design.design_info, new).tolist())"
    assert_same_after_waking(session, probe)


@pytest.mark.parametrize(
    ("code", "probe"),
    cases(
        imported_set=(
            "from wordcloud import STOPWORDS; import wordcloud; STOPWORDS.add('said'); STOPWORDS.remove('the')",
            "'said' in wordcloud.STOPWORDS, 'the' in wordcloud.STOPWORDS, STOPWORDS is wordcloud.STOPWORDS",
        ),
        under_another_name=(
            "import calendar\ndef grow(days): days[2] += 1\ngrow(calendar.mdays)",
            "getattr(calendar, 'mdays')",
        ),
        computed_key=(
            "import html.entities as e\nfor key in ('a;', 'b;'): e.html5[key] = '!'\ndel e.html5['amp;']",
            "__import__('html').unescape('&a;&amp;')",
        ),
        in_a_setting=(
            "import matplotlib.pyplot as plt; plt.rcParams['font.sans-serif'].insert(0, 'Mine')",
            "plt.rcParams.get('font.sans-serif')[:2]",
        ),
        in_a_function=(
            "def prepare():\n    import textwrap; kind = textwrap.TextWrapper\n"
            "    kind.unicode_whitespace_trans = {9: 95}\nprepare()",
            "__import__('textwrap').fill('a\\tb', expand_tabs=False)",
        ),
        in_a_magic=("%%time\nimport string; setattr(string, 'digits', '01')", "string.digits"),
        setter=(
            "import sys, numpy as np; sys.setswitchinterval(0.5); np.setbufsize(64)",
            "sys.getswitchinterval(), np.getbufsize()",
        ),
        everyday_code=(
            "import os, sys, numpy as np, pandas as pd, matplotlib.pyplot as plt, seaborn as sns\n"
            "sns.set_theme(); plt.style.use('ggplot'); plt.rcParams.update({'font.size': 5}); np.random.seed(0)\n"
            "pd.set_option('display.width', 50); sys.path.append('lib'); os.environ.update(A='b'); np.append([], 1)\n"
            "np.setdiff1d([1], [2]); frame = pd.DataFrame({'a': [1]}); frame.set_index('a'); frame.a = 2",
            "frame",
        ),
        names_that_hide_a_library=(
            "import json, email, select, numpy as np\nfrom scipy import stats\n"
            "def count(words, json):\n    stats = {}\n    for each in words: stats[each] = json[each] = 1\n"
            "count('ab', {}); email: dict = {}; email[str(1)] = 1; x = np.nan\nfor x in [[]]: x.append(1)\n"
            "[select.__doc__ for select in [[]]]; stats.norm.cdf(0)",
            "email, x",
        ),
        after_a_hidden_name=(
            "try: from calendar import mdays\nexcept ImportError: mdays = None\n"
            "def f(mdays): pass\n[0 for mdays in [1]]\nmdays += [7]",
            "__import__('calendar').mdays",
        ),
        registered_frame=(
            "import duckdb, pandas as pd; duckdb.register('t', pd.DataFrame({'a': [1]})); None",
            "duckdb.sql('FROM t').fetchall()",
        ),
        sets_anywhere=(
            "import types; kept = set(range(999)); kept -= set(range(0, 990)) | {995}; kept.add(-5)\n"
            "huge = set(range(10**6))\n"
            "held = types.SimpleNamespace(sets=[[] for _ in range(30000)] + [kept]); del kept",
            "print(held.sets[-1], next(iter(huge)))",
        ),
        import_with_no_variable=(
            "def prepare(): from sklearn.experimental import enable_halving_search_cv\nprepare()",
            "hasattr(__import__('sklearn.model_selection').model_selection, 'HalvingGridSearchCV')",
        ),
        calls_that_change_no_library=(
            "import json, pprint, shutil, numpy as np, pandas as pd, matplotlib as mpl, joblib, scipy.io\n"
            "with open('a', 'w') as file: json.dump(1, file)\n"
            "pprint.pprint(1); np.save('b', [1]); np.savetxt('c', [1]); np.testing.assert_allclose(1, 1)\n"
            "joblib.dump(1, 'd'); shutil.copy('a', 'e')\n"
            "pd.testing.assert_series_equal(pd.Series([1]), pd.Series([1])); mpl.rc('font', size=3)\n"
            "scipy.io.savemat('f', {}); stamps = {'id': 1767225600000, 'hash': hash('a')}; id(stamps)",
            "stamps",
        ),
        calls_that_only_fill_a_cache=(
            "import base64, gettext, platform, urllib.request\n"
            "found = base64.b85encode(b'a'), gettext.textdomain(), platform.uname().system\n"
            "text = urllib.request.urlopen('data:,a').read()",
            "found, text",
        ),
        attached_file=(
            "import duckdb; db = duckdb.connect()\n"
            "db.execute(\"ATTACH 'f.db'; CREATE TABLE f.t AS SELECT 7; PREPARE p AS FROM f.t\")\n"
            "db.execute('CREATE TEMP SEQUENCE s')",
            "db.execute('EXECUTE p').fetchall(), db.sql('SELECT sequence_name FROM duckdb_sequences()').fetchall()",
        ),
        unevaluated=(
            "import sympy as sp; x = sp.Symbol('x')\n"
            "forms = [sp.factor(2 * x + 2), sp.Eq(x, x, evaluate=False), sp.sin(0, evaluate=False), x / 3 + sp.pi]",
            "print(forms, forms[3] == x / 3 + sp.pi, sp.expand(forms[0]))",
        ),
        sets=(
            "words = {f'w{n}' for n in range(300)}; words -= {f'w{n}' for n in range(0, 300, 3)}; words.pop()\n"
            "class Index: pass\nalike = [{-1, -2, 6}, {-2, -1, 6}]\n"
            "index = Index(); index.by = {n: frozenset(f'{n}.{m}' for m in range(n)) for n in range(40)}",
            "print(words, index.by, alike, 'w1' in words, 'w3' in words, words | {'a'})",
        ),
    ),
)
def test_what_a_cell_changed_comes_back(session, code, probe):
    run_ok(session, code)
    assert_same_after_waking(session, probe)


def test_a_woken_set_goes_on_as_its_twin_does(session):
    make = "{name} = {{str(n) for n in range(99)}}; {name} -= set('12345'); {name}.pop()\n"
    run_ok(session, make.format(name="woken"))
    session.hibernate()
    use = "[(each.pop(), each.update(map(str, range(n * 50))), list(each)) for n in range(9)]"
    code = f"first, second = ({use} for each in (woken, twin)); first == second"
    assert printed(session, make.format(name="twin") + code) == "True"


@pytest.mark.parametrize(
    ("language", "code", "named"),
    [
        ("python", "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))", "`resource.setrlimit()`"),
        ("python", "import codecs; codecs.register_error('mine', print)", "`codecs.register_error()`"),
        ("python", "import string; del string.digits", "`string`"),
        ("python", "import functools, time; started = functools.cache(lambda: time.time()); started()", "`started`"),
        ("python", "import mimetypes; mimetypes.init([])", "`mimetypes.init()`"),
        ("python", "import resource; old = resource.setrlimit(resource.RLIMIT_CORE, (0, 0))", "`resource.setrlimit()`"),
        ("python", "import gettext; print(gettext.textdomain('mine'))", "`gettext.textdomain()`"),
        ("python", "import duckdb; duckdb.execute('SELECT setseed(0.5)')", "`<setseed>`"),
        ("python", "class Node: pass\nnodes = {Node() for _ in range(99)}", "another order: `nodes`."),
        ("python", "huge = set(map(str, range(700_000)))", "another order: `huge`."),
        ("python", "rows = [[1], [2]]; seen = {id(each): 1 for each in rows}", "in `seen` no longer"),
        ("python", "class Node: pass\nnode = Node(); key = hash(node)", "in `key` no longer"),
        ("bash", "RANDOM=7", "RANDOM"),
        ("javascript", "Math.random = () => 0.5; 1", "Math.random"),
    ],
)
def test_what_does_not_come_back_is_named(session, javascript, language, code, named):
    run_ok(session, code, language=language)
    session.hibernate()
    assert named in " ".join(run_ok(session, "", language=language).notices)


def test_a_seed_that_has_been_named_as_lost_is_not_named_again(session):
    run_ok(session, "import duckdb; duckdb.execute('SELECT setseed(0.5)'); None")
    assert session.hibernate()
    run_ok(session, "x = 1")
    assert session.hibernate() == []


def test_the_latest_result_is_not_replaced_by_an_empty_text(session):
    run_ok(session, "6 * 7")
    session.hibernate()
    assert "NameError" in session.run("_ * 2").errors
    run_ok(session, "5")
    assert printed(session, "_") == "5"


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(ELEMENTS), st.lists(ELEMENTS))
def test_any_set_keeps_its_order_and_its_members(added, removed):
    original = set(added + removed)
    for each in removed:
        original.discard(each)
    loaded, layout = pickle.loads(pickle.dumps((original, set_order.layout_of(original))))
    set_order.arrange(loaded, layout)
    assert list(loaded) == list(original)
    assert [each in loaded for each in added + removed] == [each in original for each in added + removed]
