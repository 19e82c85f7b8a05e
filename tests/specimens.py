"""Pieces of state for `state/test_twins.py`. A probe's answer depends on the state, which it usually changes."""

from typing import NamedTuple


class Specimen(NamedTuple):
    setup: str
    probe: str
    """Statements, of which the last is the answer."""
    may_name: str = ""
    """What a notice has to mention if the answer differs. Without this, the answer may never differ."""


PRELUDE = """
import array, collections, csv, dataclasses, decimal, io, logging, os, pathlib, random, re, sqlite3, sys, tempfile
import threading, time, warnings
import numpy as np, pandas as pd
"""

ARRAYS = {
    "slice": Specimen("a1 = np.arange(400.0); v1 = a1[3:90:2]", "v1 += 1; a1.sum()"),
    "view_first": Specimen("v2 = np.ones((30, 40))[::-1, 1:].T; a2 = v2.base", "a2 *= 2; v2.sum(), v2.strides"),
    "sibling_views": Specimen("v3, w3 = (lambda a: (a[:6], a[3:]))(np.zeros(9))", "v3 += 1; w3.tolist()"),
    "other_dtype": Specimen("a4 = np.zeros(64, '>i4'); v4 = a4.view('u1')", "v4[3] += 1; a4[0], a4.dtype"),
    "record_field": Specimen("a5 = np.zeros(20, 'i4,f8,U3'); v5 = a5['f1']", "v5 += 1; a5[0]"),
    "objects": Specimen("a6 = np.array([[1], 'a', None, (2, 3)], object); v6 = a6[1:]", "v6[0] += 'b'; a6.tolist()"),
    "permuted": Specimen("a7 = np.ones((3, 4, 5)).transpose(1, 2, 0) * 2; v7 = a7[1]", "v7 += 1; a7.sum(), a7.strides"),
    "windows": Specimen(
        "a8 = np.arange(50); v8 = np.lib.stride_tricks.sliding_window_view(a8, 3); b8 = np.broadcast_to(a8, (9, 50))",
        "a8 += 1; v8.sum(), b8.sum(), b8.flags.writeable",
    ),
    "over_bytes": Specimen("b9 = bytearray(200); v9 = np.frombuffer(b9, 'u1', offset=8)", "v9[0] += 1; b9[8]"),
    "dates": Specimen("a10 = np.arange('2020-01', '2024-01', dtype='M8[M]'); v10 = a10[2:]", "v10 += 1; a10[2]"),
    "masked": Specimen(
        "a11 = np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=7); v11 = a11[1:]", "v11[1] += 1; a11.filled()"
    ),
    "odd_shapes": Specimen(
        "o12 = [np.array(3), np.empty((0, 2)), np.matrix([[1, 2]]), np.array(['x'], 'T'), np.zeros(300_000)]",
        "o12[0].resize(()); o12, [each.flags.owndata for each in o12[:2]]",
    ),
    "mapped": Specimen(
        "m13 = np.memmap('m13.bin', 'i4', 'w+', shape=(50, 2)); v13 = m13[2:]",
        "v13[0] += 1; v13.flush(); np.fromfile('m13.bin', 'i4').sum(), type(v13)",
    ),
    "mapped_npy": Specimen(
        "np.save('m14.npy', np.ones(9)); m14 = np.load('m14.npy', mmap_mode='r+')", "m14 += 1; np.load('m14.npy')"
    ),
    "mapped_by_hand": Specimen(
        "import mmap; open('m15.bin', 'wb').write(bytes(8))\n"
        "with open('m15.bin', 'r+b') as f15: m15 = np.frombuffer(mmap.mmap(f15.fileno(), 0), 'u1')",
        "m15[0] += 1; np.fromfile('m15.bin', 'u1')",
        may_name="`m15`",
    ),
    "typed_array": Specimen("t16 = array.array('d', range(99))", "t16.append(1); sum(t16)"),
}

FRAMES = {
    "copy_on_write": Specimen(
        "d20 = pd.DataFrame({'a': np.arange(50), 'b': 1.5}); e20 = d20.rename(columns=str.upper); s20 = d20['b']",
        "e20.iloc[0, 0] += 1; s20.iloc[1] += 1; d20.iloc[2, 0] += 1; d20.sum().sum(), e20.sum().sum(), s20.sum()",
    ),
    "index_from_column": Specimen(
        "d21 = pd.DataFrame({'k': np.arange(40)}); e21 = d21.set_index('k')", "d21.iloc[0, 0] += 5; e21.index[0]"
    ),
    "over_an_array": Specimen("a22 = np.zeros((30, 2)); d22 = pd.DataFrame(a22, copy=False)", "a22 += 1; d22.sum()"),
    "column_types": Specimen(
        "d23 = pd.DataFrame({'s': ['a', None] * 40, 'c': pd.Categorical(['x', 'y'] * 40), 'o': [[1], 2] * 40,"
        " 'i': pd.array([1, None] * 40), 't': pd.date_range('2020', periods=80, tz='Europe/Rome')})\n"
        "d23.attrs['k'] = 1; e23 = pd.concat([d23[5:9], d23]); g23 = d23.groupby('c'); h23 = d23[:0]",
        "d23.loc[0, 's'] += 'z'; d23.head(2).to_dict(), e23.dtypes, e23.s[:6].tolist(), d23.attrs, g23.size(), h23.s",
    ),
    "arrow": Specimen(
        "import pyarrow as pa; t24 = pa.table({'s': ['abc'] * 99, 'l': [[1, None]] * 99}); u24 = t24.slice(3, 2)",
        "u24.to_pylist(), t24.num_rows",
    ),
    "sparse": Specimen(
        "import scipy.sparse; s25 = scipy.sparse.eye(40, format='csr'); v25 = s25.data", "v25 *= 2; s25.sum()"
    ),
    "forest": Specimen(
        "from sklearn.ensemble import RandomForestRegressor\n"
        "f26 = RandomForestRegressor(3, random_state=0).fit([[0], [1], [2]], [0, 1, 4]); t26 = f26.estimators_[0]",
        "f26.predict([[2]]), t26 is f26.estimators_[0]",
    ),
    "picture": Specimen(
        "from PIL import Image; i27 = Image.new('P', (20, 20), 3)", "i27.putpixel((0, 0), 9); i27.histogram()[:10]"
    ),
}

FILES = {
    "excel_writers": Specimen(
        "w94 = [pd.ExcelWriter(f'{engine}.xlsx', engine) for engine in ('openpyxl', 'xlsxwriter')]",
        "for each in w94: pd.Series([2]).to_excel(each, sheet_name=f's{len(each.sheets)}')\n"
        "[list(each.sheets) for each in w94]",
    ),
    "pdf_reader": Specimen(
        "import pypdf; w95 = pypdf.PdfWriter(); w95.add_blank_page(70, 90); w95.write('r95.pdf'); del w95\n"
        "r95 = pypdf.PdfReader('r95.pdf')",
        "r95.pages[0].mediabox",
    ),
    "unflushed": Specimen("f30 = open('f30.txt', 'w'); f30.write('é')", "f30.write('b'); open('f30.txt').read()"),
    "appending": Specimen("f31 = open('f31.bin', 'ab'); f31.write(b'a')", "f31.write(b'b'); f31.tell()"),
    "reading": Specimen(
        "open('f32.txt', 'wb').write(b'a\\r\\n' * 50); f32 = open('f32.txt', newline=''); g32 = open('f32.txt')\n"
        "f32.readline(); h32 = open('f32.txt', 'rb'); h32.read(2)",
        "f32.readline(), g32.readline(), h32.read(2), f32.name, f32.mode",
    ),
    "iterating": Specimen(
        "open('f33.txt', 'w').write('\\n'.join(map(str, range(50)))); f33 = open('f33.txt'); next(f33)",
        "next(f33)",
        may_name="`f33`",
    ),
    "csv_writer": Specimen(
        "f34 = open('f34.csv', 'w', newline='', encoding='utf-16'); w34 = csv.writer(f34, delimiter=';')",
        "w34.writerow([1, 2]); f34.flush(); open('f34.csv', 'rb').read()",
    ),
    "nameless": Specimen(
        "f35 = tempfile.TemporaryFile(); f35.write(b'a' * 200)", "f35.write(b'b'); f35.seek(0); f35.read()"
    ),
    "temporary": Specimen(
        "with tempfile.NamedTemporaryFile('w', delete=False) as f36: f36.write('kept')\n"
        "d36 = tempfile.TemporaryDirectory(); open(d36.name + '/x', 'w').close()",
        "open(f36.name).read(), f36.closed, os.listdir(d36.name)",
    ),
    "paths": Specimen(
        "p37 = pathlib.Path('p37.txt').resolve(); s37 = str(p37); p37.write_text('a')",
        "p37.write_text(p37.read_text() + 'b'); open(s37).read(), open('p37.txt').read()",
    ),
    "in_memory": Specimen(
        "b38 = io.BytesIO(b'ab' * 200); b38.read(3); s38 = io.StringIO('abc' * 9)", "b38.read(2), s38.read(2)"
    ),
    "archive": Specimen(
        "import zipfile; z39 = zipfile.ZipFile('z39.zip', 'w')",
        "z39.writestr(str(len(z39.namelist())), 'x'); z39.namelist()",
    ),
}

DATABASES = {
    "sqlite": Specimen(
        "c40 = sqlite3.connect(':memory:'); k40 = c40.cursor(); k40.execute('create table t(x)')",
        "k40.execute('insert into t values (1)'); c40.commit(); c40.execute('select count(*) from t').fetchall()",
    ),
    "sqlite_files": Specimen(
        "c47 = [sqlite3.connect(name, isolation_level=None) for name in ('c47.db', 'w47.db', 'c47.db', 'w47.db')]\n"
        "c47[1].execute('pragma journal_mode = wal').close()\n"
        "for each in c47[:2]: each.executescript('create table t(x); create temp table u as select 1').close()",
        "[each.execute('insert into t values (1)').lastrowid for each in c47], "
        "[each.execute('select * from u').fetchall() for each in c47[:2]]",
    ),
    "sqlite_options": Specimen(
        "sqlite3.register_converter('money', lambda text: decimal.Decimal(text.decode()))\n"
        "sqlite3.register_adapter(decimal.Decimal, str)\n"
        "c44 = sqlite3.connect(':memory:', 5, sqlite3.PARSE_DECLTYPES, None, False)\n"
        "c44.execute('create table t(x money)').close()",
        "t = threading.Thread(target=c44.execute, args=('insert into t values (?)', [decimal.Decimal('1.5')]))\n"
        "t.start(); t.join(); del t; c44.execute('select x from t').fetchall()",
    ),
    "sqlite_read_only": Specimen(
        "c45 = sqlite3.connect('c45.db'); c45.execute('create table t(x)'); c45.close()\n"
        "c45 = sqlite3.connect('file:c45.db?mode=ro', uri=True, isolation_level=None)\n"
        "q45 = sqlite3.connect(':memory:'); q45.execute('pragma query_only = on').close()",
        "try: c45.execute('insert into t values (1)'); refused = False\n"
        "except sqlite3.OperationalError: refused = True\n"
        "refused, q45.execute('pragma query_only').fetchall()",
    ),
    "sqlite_temporary": Specimen(
        "c46 = sqlite3.connect(':memory:', isolation_level=None); c46.executescript(\""
        "attach ':memory:' as m; attach ':memory:' as empty; attach 'c46.db' as f; create table m.a as select 2 as n;"
        "create table f.b as select 3 as n; create temp table [a log](n);"
        "create temp table k(n primary key) without rowid; insert into k values (1);"
        "create temp table t(id integer primary key autoincrement, n, twice as (2 * n)); create index i on t(n);"
        "create temp trigger g after insert on t begin insert into [a log] values (new.n); end;"
        "create temp view v as select * from t, a, b; insert into t(n) values (5), (6), (7);"
        'delete from t where n = 7; delete from [a log] where n = 5").close()',
        "c46.execute('insert into t(n) values (8)')\n"
        "[c46.execute(f'select {each}').fetchall() for each in "
        "('* from v, k', 'rowid, n from [a log]', 'name from sqlite_temp_master order by 1')]",
    ),
    "duckdb_default": Specimen(
        "import duckdb; duckdb.sql('create table t41 as select 1 as n; create view v41 as from t41')\n"
        "duckdb.sql('create macro twice(x) as 2 * x'); duckdb.sql(\"set default_order = 'desc'\")",
        "duckdb.sql('insert into t41 values (2)'); duckdb.sql('select twice(n) from v41 order by n').fetchall()",
    ),
    "duckdb_connections": Specimen(
        "import duckdb; c42 = duckdb.connect(); k42 = c42.cursor(); o42 = duckdb.connect()\n"
        "c42.sql('create table t(n int); create temp table u as select 5 as n; set variable v = 7')\n"
        "c42.register('frame', pd.DataFrame({'n': [3]})); c42.sql('create temp view w as from u')",
        "k42.sql('insert into t values (1)')\n"
        "c42.sql(\"select count(*), (from w), (from frame), getvariable('v') from t\").fetchall(), "
        "o42.sql('show tables')",
    ),
    "duckdb_file": Specimen(
        "import duckdb; c43 = duckdb.connect('c43.duckdb'); c43.sql('create table t as select 1')",
        "c43.sql('from t').fetchall()",
    ),
}

OBJECTS = {
    "wrapper": Specimen(
        "class W92:\n    __slots__ = ('inner', '__dict__')\n"
        "    def __getattr__(self, name): return getattr(self.inner, name)\n"
        "w92 = W92(); w92.inner, w92.me = [], w92",
        "w92.append(1); w92.inner, w92.me is w92",
    ),
    "plotly_parts": Specimen(
        "import plotly.graph_objects as go; f96 = go.Figure([go.Bar(), go.Bar()], {'xaxis2': {'tick0': 0}})\n"
        "f96.add_annotation(x=0); p96 = f96.data[1].marker, f96.layout.xaxis2, f96.layout.annotations[0]",
        "p96[0].opacity = (p96[0].opacity or 1) / 2; p96[1].tick0 += 1; p96[2].x += 1\n"
        "f96.data[1].marker.opacity, f96.layout.xaxis2.tick0, f96.layout.annotations[0].x",
    ),
    "soup_element": Specimen(
        "import bs4; s97 = bs4.BeautifulSoup('<p><a>x</a></p>', 'html.parser'); a97 = s97.a",
        "a97.append('y'); str(s97)",
        may_name="`a97`",
    ),
    "dispatch": Specimen(
        "import functools; f93 = functools.singledispatch(lambda it: 'any'); f93.register(int, lambda it: 'int')",
        "f93(1), f93('a')",
    ),
    "workbook": Specimen(
        "import openpyxl; b50 = openpyxl.Workbook(); s50 = b50.active; s50['A1'] = 5\n"
        "s50['A1'].font = openpyxl.styles.Font(bold=True)",
        "s50['A1'].value += 1; s50.column_dimensions['C'].width = 30; s50.row_dimensions[2].height = 9\n"
        "s50['B1'].font = openpyxl.styles.Font(size=s50['A1'].value); b50.save('b50.xlsx')\n"
        "again = openpyxl.load_workbook('b50.xlsx').active\n"
        "again['A1'].value, again['A1'].font.b, again['B1'].font.sz, again.column_dimensions['C'].width",
    ),
    "document": Specimen(
        "import docx; d51 = docx.Document(); p51 = d51.add_paragraph('a')",
        "p51.add_run('b'); d51.save('d51.docx'); [each.text for each in docx.Document('d51.docx').paragraphs]",
    ),
    "slides": Specimen(
        "import pptx; d52 = pptx.Presentation(); s52 = d52.slides.add_slide(d52.slide_layouts[0])",
        "s52.shapes.title.text += 'a'; d52.save('d52.pptx'); pptx.Presentation('d52.pptx').slides[0].shapes[0].text",
    ),
    "subclasses": Specimen(
        "class Doubling(dict):\n    def __setitem__(self, key, value): super().__setitem__(key, 2 * value)\n"
        "class DiskUsage(collections.Counter): pass\n"
        "class Named(collections.defaultdict):\n"
        "    def __init__(self, name): super().__init__(list); self.name = name\n"
        "class Dotted(dict):\n    def __init__(self): self.__dict__ = self\n"
        "d53 = Doubling(); d53['a'] = 1; t53 = DiskUsage('aab'); t53.unit = 'x'; n53 = Named('n'); o53 = Dotted()",
        "n53['k'].append(1); o53.n = len(n53['k']); d53, t53, t53.unit, n53.name, dict(n53), dict(o53)",
    ),
    "exception": Specimen(
        "class Refused(Exception):\n    def __init__(self, code): super().__init__(f'code {code}'); self.code = code\n"
        "e54 = Refused(4)",
        "str(e54), e54.code",
    ),
    "dict_view": Specimen("d55 = {}; k55 = d55.keys()", "d55[len(d55)] = 1; list(k55)"),
    "small_things": Specimen(
        "m56 = re.search(r'(?P<n>\\d+)', 'ab12'); l56 = threading.Lock(); e56 = threading.Event()\n"
        "i56 = iter(range(99))",
        "m56['n'], m56.span(), l56.locked(), e56.is_set(), next(i56)",
    ),
    "long_chain": Specimen("c57 = None\nfor n57 in range(1500): c57 = [c57]", "len(c57)", may_name="`c57`"),
    "generator": Specimen("g58 = (n for n in range(99))", "next(g58)", may_name="`g58`"),
    "own_module": Specimen(
        "open('own59.py', 'w').write('seen = []\\ncount = 0\\ndef up():\\n    global count; count += 1')\n"
        "import own59; from own59 import seen",
        "own59.up(); seen.append(1); own59.count, own59.seen",
    ),
    "graph": Specimen(
        "import networkx; g60 = networkx.path_graph(4); n60 = g60.nodes", "g60.add_node(len(g60)); list(n60)"
    ),
}

SETTINGS = {
    "logging": Specimen(
        "log70 = io.StringIO(); logging.basicConfig(level='INFO', stream=log70, format='%(name)s: %(message)s')\n"
        "logging.getLogger('quiet').setLevel('ERROR'); logging.root.addHandler(logging.FileHandler('log70.txt'))",
        "logging.info('a'); logging.getLogger('quiet').warning('b'); log70.getvalue(), open('log70.txt').read()",
    ),
    "numpy": Specimen("np.set_printoptions(precision=2); np.seterr(under='warn')", "np.array([1 / 3]), np.geterr()"),
    "warnings": Specimen(
        "warnings.filterwarnings('error', 'seventy')",
        "try: warnings.warn('seventy'); raised = False\nexcept UserWarning: raised = True\nraised",
    ),
    "decimal": Specimen("decimal.getcontext().prec = 5", "decimal.Decimal(1) / 3"),
    "random": Specimen("random.seed(1); np.random.seed(1)", "random.random(), np.random.rand()"),
    "pandas": Specimen("pd.options.display.float_format = '{:.1f}'.format", "pd.Series([1 / 3])"),
    "interpreter": Specimen(
        "sys.setrecursionlimit(4321); os.umask(0o27); csv.field_size_limit(999_999)",
        "sys.getrecursionlimit(), os.umask(0o27), csv.field_size_limit()",
    ),
    "time_zone": Specimen("os.environ['TZ'] = 'XYZ-3'; time.tzset()", "time.localtime(0).tm_hour"),
    "scikit_learn": Specimen("import sklearn; sklearn.set_config(display='text')", "sklearn.get_config()['display']"),
    "mpmath": Specimen("import mpmath; from mpmath import mp; mp.dps = 30", "mpmath.mpf(1) / 3, mp is mpmath.mp"),
    "module_attributes": Specimen(
        "from PIL import Image; Image.MAX_IMAGE_PIXELS = 5000; pd.Series.twice = lambda self: 2 * self.sum()",
        "Image.MAX_IMAGE_PIXELS, pd.Series([2]).twice()",
    ),
    "ipython": Specimen(
        "%precision %.3f\n%config InteractiveShell.ast_node_interactivity = 'last'\n%load_ext autoreload",
        "get_ipython().display_formatter.format(1 / 3)[0], get_ipython().ast_node_interactivity, "
        "bool(get_ipython().find_line_magic('aimport'))",
    ),
    "sympy": Specimen("import sympy; sympy.init_printing(order='rev-lex')", "sympy.sstr(sympy.Symbol('x') + 1)"),
    "altair": Specimen(
        "import altair as alt; alt.data_transformers.disable_max_rows(); alt.theme.enable('dark')",
        "alt.data_transformers.options, alt.theme.active",
    ),
    "logged_warnings": Specimen("logging.captureWarnings(True)", "warnings.showwarning.__module__"),
    "matplotlib": Specimen("import matplotlib as mpl; mpl.rc('font', size=3)", "mpl.rcParams['font.size']"),
}

REGISTRATIONS = {
    "chart_font": Specimen(
        "import shutil; from matplotlib import font_manager as fm80\n"
        "fm80.fontManager.addfont(shutil.copy(fm80.findfont('DejaVu Serif'), 'f80.ttf'))",
        "sum(str(each.fname).endswith('f80.ttf') for each in fm80.fontManager.ttflist)",
    ),
    "colormap": Specimen(
        "import matplotlib as mpl, seaborn; mpl.colormaps.register(mpl.colors.ListedColormap(['red', 'tan'], 'c81'))",
        "mpl.colormaps['c81'](1), mpl.colormaps['rocket'].N",
    ),
    "color_codes": Specimen("import matplotlib as mpl, seaborn; seaborn.set_color_codes()", "mpl.colors.to_hex('b')"),
    "pdf_font": Specimen(
        "from reportlab.lib.fonts import tt2ps; from reportlab.pdfbase import pdfmetrics, ttfonts\n"
        "pdfmetrics.registerFont(ttfonts.TTFont('F83', 'Vera.ttf'))\n"
        "pdfmetrics.registerFontFamily('F83', bold='Courier')",
        "pdfmetrics.stringWidth('abc', 'F83', 10), tt2ps('F83', 1, 0)",
    ),
    "accessor": Specimen(
        "@pd.api.extensions.register_series_accessor('a84')\n"
        "class A84:\n    def __init__(self, series): self.total = series.sum()",
        "pd.Series([1, 2]).a84.total",
    ),
    "progress_apply": Specimen(
        "from tqdm.auto import tqdm; tqdm.pandas(disable=True)",
        "pd.Series([-1]).progress_apply(abs), pd.Series([1]).groupby([0]).progress_apply(len)",
    ),
    "dialect": Specimen("csv.register_dialect('d86', delimiter='|')", "list(csv.reader(['a|b'], 'd86'))"),
    "yaml": Specimen(
        "import yaml; yaml.SafeDumper.add_representer(complex, lambda dumper, it: dumper.represent_str(str(it)))",
        "yaml.safe_dump([1j])",
    ),
    "xml_namespace": Specimen(
        "import xml.etree.ElementTree as ET; ET.register_namespace('k', 'urn:k')", "ET.tostring(ET.Element('{urn:k}a'))"
    ),
    "mime_type": Specimen("import mimetypes; mimetypes.add_type('a/b', '.m89')", "mimetypes.guess_type('x.m89')"),
    "magics": Specimen(
        "get_ipython().register_magic_function(lambda line: 2 * line, magic_name='m90')\n%alias a90 true",
        "get_ipython().run_line_magic('m90', 'a'), get_ipython().alias_manager.retrieve_alias('a90')",
    ),
    "signal_handler": Specimen(
        "import signal; s91 = []; signal.signal(signal.SIGALRM, lambda *_: s91.append(1))",
        "signal.raise_signal(signal.SIGALRM); s91",
    ),
}

SPECIMENS = {**ARRAYS, **FRAMES, **FILES, **DATABASES, **OBJECTS, **SETTINGS, **REGISTRATIONS}
