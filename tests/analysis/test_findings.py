"""The model hears when a cell has damaged its data, and hears nothing otherwise."""

import uuid

import pytest

from kernelexec import ExecutionResult, Finding
from support import printed, run_ok

pytestmark = pytest.mark.executors("namespaces")

TABLES = """
import functools, io, numpy as np, pandas as pd, matplotlib.pyplot as plt, PIL.Image
from kernelexec_kernel.workers.python import findings
findings._said.clear()
sales = pd.DataFrame({
    'store': [10, 20, 20, 30, 40],
    'price': ['1.5', '$7', '$7', None, ' '],
    'area': ['east', None, 'west', 'west', 'east'],
    'sold': ['02/03/2024', '04/03/2024', '25/03/2024', '05/05/2024', None],
    'when': pd.to_datetime(['2024-01-01', None, '2024-02-01', '2024-02-02', '2024-03-01']),
    'n': [0, 1, 2, 3, 4],
})
stores = pd.DataFrame({'store': [10, 20, 30, 40], 'boss': list('wxyz')})
twice, few = pd.concat([stores, stores[1:2]]), stores[:2]
east = pd.CategoricalDtype(['east'])
CSV = 'sold,n\\n02/03/2024,1\\n04/03/2024,2'
"""
POLARS = """
import polars as pl
sales, stores, twice, few = (pl.DataFrame(each.to_dict('list'), strict=False) for each in (
    sales[['store', 'n']].assign(price=['1.5', '$7', '$7', '2', ' ']), stores, twice, few))
"""
PRICES = ("values_lost", 2, "price: 2 of 5 values became NaN, such as '$7'.")
WEST = ("values_lost", 2, "area: 2 of 5 values became NaN, such as 'west'")
REPEATS = ("rows_multiplied", 2, "Join on store: 5 rows became 7; 1 key repeats on the right, such as 20.")
DROPPED = ("rows_unmatched", 2, "Join on store: 2 of 5 rows were dropped for want of a match, such as 30.")
ALONE = ("rows_unmatched", 2, "Join on store: 2 of 5 rows found no match, such as 30.")
NO_AREA = ("rows_ungrouped", 1, "left out 1 of 5 rows that have no area, such as row 1.")
NO_TIME = ("rows_ungrouped", 1, "left out 1 of 5 rows that have no when.")
SWAPPED = ("ambiguous_dates", 2, "sold: 2 of 5 dates were read month first, such as '02/03/2024' as 3 February, but")
UNSURE = ("ambiguous_dates", 2, "sold: 2 of 2 dates were read month first")
NULLS = ("values_lost", 2, "price: 2 of 5 values became null, such as '$7'.")

PANDAS_CASES = {
    "pd.to_numeric(sales.price, errors='coerce').fillna(0)": [PRICES],
    "pd.to_numeric(sales.price, 'coerce')": [PRICES],
    "pd.to_numeric(arg=sales.price.astype('string'), errors='coerce')": [PRICES],
    "pd.to_numeric(['1', 'x'], errors='coerce')": [("values_lost", 1, "1 of 2 values became NaN, such as 'x'.")],
    "sales[['price', 'n']].apply(pd.to_numeric, errors='coerce')": [PRICES],
    "sales[['price', 'n']].map(lambda x: pd.to_numeric(x, errors='coerce'))": [PRICES],
    "sales.price.apply(pd.to_numeric, errors='coerce')": [PRICES],
    "sales.price.map(functools.partial(pd.to_numeric, errors='coerce'))": [PRICES],
    "sales.price.pipe(pd.to_numeric, errors='coerce')": [PRICES],
    "for _ in range(3): pd.to_numeric(sales.price, errors='coerce')": [PRICES],
    "pd.to_timedelta(pd.Series(['1h', 'soon']), errors='coerce')": [("values_lost", 1, "NaT, such as 'soon'")],
    "pd.to_datetime(sales.sold, format='%m/%d/%Y', errors='coerce')": [("values_lost", 1, "'25/03/2024'")],
    "sales.area.map({'east': 'E'})": [WEST],
    "sales.area.map({'east': 'E'}.get)": [WEST],
    "sales.area.map(pd.Series({'east': 1}))": [WEST],
    "sales.area.astype('category').map({'east': True})": [WEST],
    "sales.set_index('area').index.map({'east': 1})": [WEST],
    "sales.area.astype(east)": [WEST],
    "sales.astype({'area': east})": [WEST],
    "pd.Categorical(sales.area, ['east'])": [WEST],
    "sales.area.astype('category').cat.set_categories(['east'])": [WEST],
    "pd.cut(sales.n, [0, 2, 4])": [("values_lost", 1, "such as 0, which is in no bin")],
    "pd.Series(['$1', 2.5, None]).str.replace('$', '')": [("values_lost", 1, "such as 2.5, since .str")],
    "sales.merge(twice)": [REPEATS],
    "pd.merge(sales, twice, how='outer', on='store')": [REPEATS],
    "sales.join(twice.set_index('store'), on='store')": [REPEATS],
    "sales.set_index('store').join(twice.set_index('store'))": [REPEATS],
    "twice.merge(sales, how='right')": [("rows_multiplied", 2, "repeats on the left")],
    "sales.merge(few, validate='m:1')": [DROPPED],
    "sales.set_index('store').merge(few, left_index=True, right_on='store')": [DROPPED],
    "sales.merge(few, how='left', sort=True)": [ALONE],
    "few.merge(sales, how='right')": [ALONE],
    "sales.merge(twice[twice.store < 30])": [("rows_multiplied", 2, "2 of its rows are repeats"), DROPPED],
    "sales.merge(few.assign(n=0), on=['store', 'n'])": [("rows_unmatched", 4, "store, n: 4 of 5 rows")],
    "sales.groupby(['store', 'area']).n.sum()": [NO_AREA],
    "sales.n.groupby(sales.area.astype('category'), observed=True).sum()": [NO_AREA],
    "sales.set_index('area').groupby(level=0).n.sum()": [("rows_ungrouped", 1, "no area")],
    "sales.pivot_table('n', 'area', 'store', aggfunc=['sum', 'max'], margins=True)": [NO_AREA],
    "pd.crosstab(sales.area, sales.store)": [NO_AREA],
    "sales.resample('MS', on='when').n.sum()": [NO_TIME],
    "sales.groupby([pd.Grouper(key='when', freq='MS'), 'store']).n.sum()": [NO_TIME],
    "pd.Series(['a', None] * 60_000, dtype=object).to_frame('k').groupby('k').size()": [
        ("rows_ungrouped", 60_000, "k")
    ],
    "pd.to_datetime(sales.sold, format='mixed')": [SWAPPED],
    "pd.to_datetime(sales.sold, errors='coerce')": [("values_lost", 1, "'25/03/2024'"), SWAPPED],
    "sales.sold.apply(pd.to_datetime)": [SWAPPED],
    "sales.sold.astype('datetime64[ns]')": [SWAPPED],
    "pd.DatetimeIndex(sales.sold)": [SWAPPED],
    "pd.read_csv(io.StringIO(CSV), parse_dates=['sold'])": [UNSURE],
    "pd.read_csv(io.StringIO(CSV), index_col=0, parse_dates=True)": [UNSURE],
    "pd.to_datetime(pd.Series(['2024-03-02']), dayfirst=True)": [("ambiguous_dates", 1, "as 3 February")],
    "plt.plot([1]); plt.show(); plt.title('T'); plt.savefig('a.pdf')": [("blank_picture", 1, "'a.pdf'")],
    "PIL.Image.new('RGB', (9, 9), 'white').save('b.png')": [("blank_picture", 1, "'b.png' was saved all white")],
}
CAREFUL_PANDAS = [
    "sales[pd.to_numeric(sales.price, errors='coerce').isna()]",
    "pd.to_numeric(sales.price.astype(str).str.lstrip('$'), errors='coerce')",
    "pd.to_datetime(sales.sold, format='%m/%d/%Y', errors='coerce').fillna(pd.to_datetime(sales.sold, dayfirst=True))",
    "sales.area.map({'east': 1}).fillna(0)",
    "sales.area.map({'east': 'E', 'west': np.nan})",
    "sales.n.map(lambda n: n or None)",
    "sales.area.astype('category')",
    "pd.cut(sales.n, [0, 2, 4], include_lowest=True)",
    "sales.merge(stores)",
    "stores.merge(sales, how='right')",
    "sales.merge(twice, validate='m:m')",
    "sales.merge(sales, on='store')",
    "sales.merge(few, how='left', indicator=True)",
    "sales.merge(few, how='outer')",
    "sales.merge(few, how='cross')",
    "sales.merge(few[['store']])",
    "pd.merge_asof(sales, few[1:], on='store')",
    "sales.groupby('area', dropna=True).n.sum()",
    "sales.pivot_table('n', 'area', dropna=True)",
    "pd.crosstab(sales.area, sales.store, dropna=False)",
    "sales.value_counts(), sales.describe(include='all')",
    "pd.to_datetime(sales.sold[:2], dayfirst=False)",
    "pd.to_datetime(['02/03/2024', '02/25/2024'])",
    "pd.to_datetime(['25/03/2024', '02/03/2024'])",
    "pd.to_datetime('02/03/2024')",
    "pd.read_csv(io.StringIO(CSV), parse_dates=['sold'], dayfirst=False)",
    "pd.read_csv(io.StringIO(CSV), parse_dates=['sold'], date_format='%m/%d/%Y')",
    "import seaborn; seaborn.barplot(sales, x='area', y='n'); plt.savefig('c.svg')",
    "plt.savefig('d.svg'); plt.text(0, 0, 'T'); plt.savefig('d.svg')",
    "PIL.Image.new('RGB', (9, 9), 'red').save('e.png')",
]
POLARS_CASES = {
    "sales.with_columns(pl.col('price').cast(pl.Float64, strict=False))": [NULLS],
    "sales.select(x=pl.col('price').str.strip_chars().cast(float, strict=False))": [NULLS],
    "sales.with_columns([pl.col('price', 'n').cast(float, strict=False)])": [NULLS],
    "sales.cast({'price': pl.Float64}, strict=False)": [NULLS],
    "sales['price'].cast(float, strict=False)": [NULLS],
    "sales['price'].str.to_date('%F', strict=False)": [("values_lost", 4, "'1.5'")],
    "sales.with_columns(pl.col('price').str.to_date('%F', strict=False))": [("values_lost", 4, "'1.5'")],
    "sales.with_columns(pl.col('store').replace_strict({10: 'a'}, default=None))": [("values_lost", 4, "20")],
    "sales.join(twice, on='store', how='left')": [REPEATS],
    "sales.join(few, 'store')": [DROPPED],
    "sales.join(few, on='store', how='left')": [ALONE],
    "few.join(sales, on='store', how='right')": [ALONE],
    "sales.join(twice.filter(pl.col('store') < 30), on='store')": [("rows_multiplied", 2, "repeats"), DROPPED],
    "sales.with_columns(pl.col('n').shift().cast(float, strict=False))": [],
    "sales.join(stores, on='store')": [],
    "sales.join(few, on='store', how='anti')": [],
    "sales.join(twice, on='store', validate='m:m')": [],
}
LOSS = "x = pd.to_numeric(sales.price, errors='coerce')"


@pytest.fixture(scope="module")
def shared(analysis_executor):
    with analysis_executor.session(uuid.uuid4().hex) as opened:
        yield opened


def assert_found(result, expected):
    assert result.status == "ok", result.errors
    assert [(each.kind, each.count) for each in result.findings] == [each[:2] for each in expected], result.findings
    for finding, (_, _, words) in zip(result.findings, expected, strict=True):
        assert words in finding.text and f"Check: {finding.text}" in result.to_text().split("\n")


@pytest.mark.parametrize("code", [*PANDAS_CASES, *CAREFUL_PANDAS])
def test_pandas_and_pictures(shared, code):
    assert_found(shared.run(TABLES + code), PANDAS_CASES.get(code, []))


@pytest.mark.parametrize("code", POLARS_CASES)
def test_polars(shared, code):
    assert_found(shared.run(TABLES + POLARS + code), POLARS_CASES[code])


def test_a_finding_is_said_once_unless_its_cell_came_to_nothing(session):
    run_ok(session, TABLES)
    assert session.run(f"{LOSS}; 1 / 0", atomic=True).findings == []
    assert len(session.run(f"{LOSS}; 1 / 0").findings) == 1
    result = session.run(LOSS)
    assert result.findings == [Finding(kind=PRICES[0], count=PRICES[1], text=PRICES[2])]
    assert ExecutionResult.from_dict(result.to_dict()).findings == result.findings
    assert PRICES[2] in session.to_notebook().cells[-1].outputs[-1].text
    assert session.run(LOSS).findings == []


def test_a_loop_gives_one_line(shared):
    result = shared.run(TABLES + "for n in range(1, 200): pd.to_numeric(pd.Series(['x'] * n), errors='coerce')")
    assert_found(result, [("values_lost", 1, "Likewise 198 more times.")])


def test_the_sessions_own_modules_count(session):
    session.write_file("cleaning.py", f"import pandas as pd\ndef clean(sales): {LOSS}")
    assert_found(session.run(TABLES + "import cleaning; cleaning.clean(sales)"), [PRICES])


def test_code_cannot_notice_the_checks(shared):
    code = """
import inspect, pickle, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter('always')
    pd.to_datetime(['25/03/2024'])
assert '<cell' in caught[0].filename, caught[0].filename
for each in (pd.to_numeric, pd.to_datetime, pd.cut, pd.Series.map, pd.DataFrame.groupby, pd.DataFrame.astype):
    assert pickle.loads(pickle.dumps(each)) is each
assert pickle.loads(pickle.dumps(pd.DatetimeIndex(sales.when))).equals(pd.DatetimeIndex(sales.when))
list(inspect.signature(pd.to_numeric).parameters)[:2]
"""
    assert printed(shared, TABLES + code) == "['arg', 'errors']"
    for call in ("pd.to_numeric(['x'])", "pd.to_numeric([1], wrong=1)", "sales.merge(twice, validate='1:1')"):
        assert "watch" not in shared.run(call).to_text()


def test_a_reshaped_table_says_what_it_was(shared):
    run_ok(shared, "import pandas as pd; long = pd.DataFrame({'n': range(1200)})")
    assert "long: 3 rows (was 1,200) x 1 columns" in shared.run("long = long[:3]; long").to_text()
