"""Analyses of generated data, cell by cell, in the manner that models write them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

_SCRIPTS = {
    "churn": """
import pandas as pd, numpy as np
df = pd.read_csv('customers.csv')
df.head()
# %%
df.info()
df.isna().sum()
# %%
df.describe()
# %%
df['income'] = df['income'].fillna(df['income'].median())
df.groupby('plan')['churned'].agg(['mean', 'count'])
# %%
import seaborn as sns, matplotlib.pyplot as plt
sns.boxplot(data=df, x='plan', y='monthly_fee')
plt.title('Fee by plan')
plt.show()
# %%
from sklearn.model_selection import train_test_split
X = pd.get_dummies(df.drop(columns=['customer_id', 'churned']), drop_first=True)
y = df['churned']
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, random_state=0)
# %%
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import classification_report
model = RandomForestClassifier(50, random_state=0).fit(X_train, y_train)
print(classification_report(y_test, model.predict(X_test)))
# %%
importance = pd.Series(model.feature_importances_, X.columns).sort_values(ascending=False)
print(importance.head(8))
""",
    "workbook": """
import pandas as pd
sheets = pd.read_excel('budget.xlsx', sheet_name=None, header=None)
for name, sheet in sheets.items():
    print(name, sheet.shape)
    print(sheet.head(5))
# %%
frames = [pd.read_excel('budget.xlsx', name, skiprows=2).assign(Quarter=name) for name in sheets]
budget = pd.concat(frames, ignore_index=True)
budget['Variance'] = budget['Actual'] - budget['Planned']
budget.head()
# %%
pivot = budget.pivot_table(index='Department', columns='Quarter', values='Variance', aggfunc='sum', margins=True)
pivot.round(0)
# %%
print(budget.nlargest(5, 'Variance').to_markdown(index=False))
# %%
with pd.ExcelWriter('variance.xlsx') as writer:
    pivot.to_excel(writer, sheet_name='Summary')
""",
    "forecast": """
import pandas as pd, matplotlib.pyplot as plt
orders = pd.read_csv('orders.csv', parse_dates=['date'])
print(orders.shape)
orders.tail()
# %%
daily = orders.groupby('date')['amount'].sum()
monthly = daily.resample('MS').sum()
monthly.plot(title='Monthly revenue', figsize=(10, 4))
# %%
orders.groupby([orders.date.dt.year, 'region'])['amount'].agg(['sum', 'mean', 'count']).round(1)
# %%
from statsmodels.tsa.holtwinters import ExponentialSmoothing
fit = ExponentialSmoothing(monthly, trend='add', seasonal='add', seasonal_periods=12).fit()
forecast = fit.forecast(6)
print(forecast.round())
# %%
fig, ax = plt.subplots(figsize=(10, 4))
monthly.plot(ax=ax, label='actual')
forecast.plot(ax=ax, label='forecast')
ax.legend()
fig.savefig('forecast.png')
""",
    "survey": """
import pandas as pd
survey = pd.read_csv('survey.csv')
survey.head()
# %%
survey.describe().T.round(2)
# %%
questions = [name for name in survey if name.startswith('question')]
survey['score'] = survey[questions].mean(axis=1)
survey.groupby('group')['score'].describe()
# %%
from scipy import stats
a, b = (survey.loc[survey.group == name, 'score'] for name in ('control', 'treatment'))
t, p = stats.ttest_ind(a, b)
print(f't = {t:.2f}, p = {p:.4f}')
# %%
import seaborn as sns
correlations = survey[questions[:6]].corr(method='spearman')
print(correlations.round(2))
sns.heatmap(correlations, annot=True)
""",
    "segments": """
import pandas as pd
df = pd.read_csv('customers.csv')
df.shape
# %%
df.head()
# %%
df.dtypes
# %%
df.isna().mean().round(3)
# %%
df = df.dropna(subset=['income']).drop_duplicates('customer_id')
len(df)
# %%
df['plan'].value_counts(normalize=True)
# %%
df['age_band'] = pd.cut(df['age'], [17, 30, 45, 60, 80])
df.groupby('age_band', observed=True)['churned'].mean()
# %%
pd.crosstab(df['region'], df['plan'])
# %%
from scipy.stats import chi2_contingency
chi2_contingency(pd.crosstab(df['plan'], df['churned']))[:2]
# %%
from sklearn.preprocessing import StandardScaler
from sklearn.linear_model import LogisticRegression
columns = ['age', 'income', 'monthly_fee', 'tenure_months', 'support_calls']
X = StandardScaler().fit_transform(df[columns])
model = LogisticRegression().fit(X, df['churned'])
# %%
pd.Series(model.coef_[0], columns).sort_values().round(2)
# %%
round(model.score(X, df['churned']), 3)
""",
    "revenue": """
import pandas as pd
orders = pd.read_csv('orders.csv', parse_dates=['date'])
orders.head()
# %%
orders.info()
# %%
orders['amount'].describe()
# %%
orders['date'].min(), orders['date'].max()
# %%
orders['year'], orders['weekday'] = orders['date'].dt.year, orders['date'].dt.day_name()
# %%
yearly = orders.groupby('year')['amount'].sum()
yearly
# %%
yearly.pct_change().round(3)
# %%
orders.pivot_table(index='weekday', columns='region', values='amount').round(1)
# %%
low, high = orders['amount'].quantile([0.25, 0.75])
outliers = orders[orders['amount'] > high + 1.5 * (high - low)]
len(outliers)
# %%
outliers.nlargest(5, 'amount')
# %%
orders.set_index('date')['amount'].resample('QS').sum().tail(4)
# %%
yearly.to_csv('yearly.csv')
""",
    "prices": """
import pandas as pd, numpy as np
houses = pd.read_csv('houses.csv')
print(houses.dtypes)
houses.sample(5, random_state=0)
# %%
houses['log_price'] = np.log(houses['price'])
houses.select_dtypes('number').corr()['price'].sort_values()
# %%
import statsmodels.formula.api as smf
fit = smf.ols('log_price ~ area + rooms + C(district)', houses).fit()
print(fit.summary())
# %%
import matplotlib.pyplot as plt
fig, axes = plt.subplots(1, 2, figsize=(10, 4))
axes[0].scatter(fit.fittedvalues, fit.resid, s=4)
axes[1].hist(fit.resid, bins=30)
plt.tight_layout()
# %%
houses['residual'] = fit.resid
houses.nsmallest(10, 'residual')
""",
}
ANALYSES = {name: re.split(r"\n# %%\n", script.strip()) for name, script in _SCRIPTS.items()}
"""Each analysis as a list of cells."""


def upload_for(cells: list[str], folder: Path) -> Path:
    """Returns the file, of those that `write_data` has written, that an analysis reads."""
    return next(path for path in folder.iterdir() if path.name in cells[0])


def write_data(folder: Path) -> None:
    """Writes the files that the analyses read. They are the same on every run."""
    dice, size = np.random.default_rng(0), 5000
    fee, tenure = dice.gamma(6, 10, size).round(2), dice.integers(1, 72, size)
    customers = {
        "customer_id": np.arange(size) + 10_000,
        "age": dice.integers(18, 80, size),
        "income": np.where(dice.random(size) < 0.05, np.nan, dice.lognormal(10.8, 0.4, size).round()),
        "plan": dice.choice(["basic", "plus", "premium"], size),
        "region": dice.choice(["North", "South", "East", "West"], size),
        "monthly_fee": fee,
        "tenure_months": tenure,
        "support_calls": dice.poisson(1.5, size),
        "churned": (dice.random(size) < fee / 200 - tenure / 400).astype(int),
    }
    pd.DataFrame(customers).to_csv(folder / "customers.csv", index=False)
    with pd.ExcelWriter(folder / "budget.xlsx", engine="openpyxl") as book:
        for quarter in ("Q1", "Q2", "Q3", "Q4"):
            planned = dice.integers(5, 90, 40) * 1000
            lines = {
                "Department": dice.choice(["Marketing", "Research", "Sales", "Support"], 40),
                "Item": dice.choice(["Travel", "Software licences", "Contractors", "Events"], 40),
                "Planned": planned,
                "Actual": (planned * dice.normal(1, 0.15, 40)).round(2),
            }
            pd.DataFrame(lines).to_excel(book, sheet_name=quarter, startrow=2, index=False)
            book.sheets[quarter]["A1"] = f"Budget against actuals, {quarter}"
    days = dice.integers(0, 1461, 4 * size)
    orders = {
        "date": pd.Timestamp("2022-01-01") + pd.to_timedelta(np.sort(days), "D"),
        "region": dice.choice(["North", "South"], len(days)),
        "amount": (dice.gamma(2, 30, len(days)) * (1 + np.sort(days) / 2000)).round(2),
    }
    pd.DataFrame(orders).to_csv(folder / "orders.csv", index=False)
    answers = pd.DataFrame(dice.integers(1, 6, (800, 24))).add_prefix("question_")
    answers.assign(group=dice.choice(["control", "treatment"], 800)).to_csv(folder / "survey.csv", index=False)
    area = dice.normal(110, 30, size).clip(25).round()
    houses = {
        "district": dice.choice(["Harbour", "Old Town", "University"], size),
        "area": area,
        "rooms": (area / 30).round().astype(int),
        "built": dice.integers(1900, 2024, size),
        "price": (area * dice.lognormal(8, 0.2, size)).round(-3),
    }
    pd.DataFrame(houses).to_csv(folder / "houses.csv", index=False)
