"""Short sessions about one small table of bicycle trips, cell by cell, as a model answers a question."""

import re
from pathlib import Path

UPLOAD = "trips.csv"
_LOAD = f"import pandas as pd\ntrips = pd.read_csv('{UPLOAD}')\ntrips.head()"

_CHATS = {
    "busiest": """
trips.shape
# %%
trips.columns.tolist()
# %%
counts = trips['station'].value_counts()
counts.head()
# %%
top = counts.idxmax()
print(top, counts.max())
# %%
at_top = trips[trips['station'] == top]
at_top['minutes'].mean()
# %%
at_top.groupby('member')['minutes'].median()
# %%
print(f"{len(at_top) / len(trips):.1%}")
""",
    "gaps": """
trips.isna().sum()
# %%
trips.dtypes
# %%
missing = trips[trips['age'].isna()]
len(missing)
# %%
trips['age'] = trips['age'].fillna(trips['age'].median())
# %%
trips['age'].describe()
# %%
trips[['age', 'minutes', 'km']].corr().round(2)
# %%
print(round(trips['age'].std(), 2))
""",
    "speed": """
trips['kmh'] = trips['km'] / trips['minutes'] * 60
trips['kmh'].describe()
# %%
q1, q3 = trips['kmh'].quantile([0.25, 0.75])
print(q1, q3)
# %%
fast = trips[trips['kmh'] > q3 + 1.5 * (q3 - q1)]
len(fast)
# %%
fast.sort_values('kmh', ascending=False).head(3)
# %%
usual = trips.drop(fast.index)
# %%
usual.groupby('bike')['kmh'].agg(['mean', 'count']).round(1)
# %%
print(usual['kmh'].skew())
""",
    "months": """
trips['start'] = pd.to_datetime(trips['start'])
# %%
trips['start'].min(), trips['start'].max()
# %%
trips['month'] = trips['start'].dt.month
by_month = trips.groupby('month').size()
by_month
# %%
by_month.idxmax()
# %%
by_month.diff().abs().nlargest(2)
# %%
trips.loc[trips['month'].isin([6, 7, 8]), 'km'].sum()
# %%
trips['member'].mean()
""",
}
_MODELLING = """
trips = trips.dropna()
trips.describe()
# %%
from scipy import stats
stats.shapiro(trips['minutes'].head(500))
# %%
members, others = trips[trips.member], trips[~trips.member]
stats.mannwhitneyu(members['minutes'], others['minutes'])
# %%
stats.pearsonr(trips['km'], trips['minutes'])
# %%
X = pd.get_dummies(trips[['km', 'age', 'bike', 'member']], drop_first=True)
y = trips['minutes']
# %%
from sklearn.model_selection import train_test_split
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=1)
# %%
from sklearn.linear_model import Ridge
ridge = Ridge().fit(X_train, y_train)
ridge.score(X_test, y_test)
# %%
from sklearn.tree import DecisionTreeRegressor
tree = DecisionTreeRegressor(max_depth=4, random_state=1).fit(X_train, y_train)
tree.score(X_test, y_test)
# %%
from sklearn.metrics import mean_absolute_error
mean_absolute_error(y_test, ridge.predict(X_test))
# %%
pd.Series(ridge.coef_, X.columns).round(2)
# %%
stats.describe(y_test - ridge.predict(X_test))
"""
_FIRST = """
trips.describe()
# %%
import seaborn as sns
sns.histplot(trips, x='minutes', hue='bike');
# %%
from sklearn.linear_model import LinearRegression
LinearRegression().fit(trips[['km']], trips['minutes']).coef_
"""


def _cells(script: str) -> list[str]:
    return [_LOAD, *re.split(r"\n# %%\n", script.strip())]


CHATS = {name: _cells(script) for name, script in _CHATS.items()}
"""These have eight cells of pandas each."""
MODELLING = _cells(_MODELLING)
"""This has a dozen cells, with SciPy and scikit-learn."""
FIRST = _cells(_FIRST)
"""This has pandas, seaborn and scikit-learn."""


def write_trips(folder: Path) -> None:
    import numpy as np  # A process that is being timed from its start must not import these.
    import pandas as pd

    dice, size = np.random.default_rng(1), 1500
    km = dice.gamma(2, 1.5, size).round(2) + 0.2
    trips = {
        "start": pd.Timestamp("2026-01-01") + pd.to_timedelta(dice.integers(0, 365 * 24, size), "h"),
        "station": dice.choice([f"Station {number}" for number in range(20)], size),
        "bike": dice.choice(["classic", "electric"], size),
        "member": dice.random(size) < 0.7,
        "age": np.where(dice.random(size) < 0.1, np.nan, dice.integers(16, 70, size)),
        "km": km,
        "minutes": (km * dice.lognormal(1.4, 0.3, size)).round(1),
    }
    pd.DataFrame(trips).to_csv(folder / UPLOAD, index=False)
