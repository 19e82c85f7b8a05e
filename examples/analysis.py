# %% [markdown]
# Which region is growing fastest? The figures in sales.xlsx are made up.
# From the repository's root: `kernelexec run --working-directory examples examples/analysis.py`.
# Each cell is one turn, and finds the variables that the earlier ones left.

# %% Look
import io
from pathlib import Path

import docx
import matplotlib.pyplot as plt
import pandas as pd
import statsmodels.formula.api as smf

sheets = pd.read_excel("sales.xlsx", sheet_name=None, header=None)
print(f"Sheets: {', '.join(sheets)}")
print(sheets["South"].head(7).fillna("").to_string(header=False), end="\n\n")


# %% Clean
def clean(sheet: pd.DataFrame) -> pd.DataFrame:
    """Drops the title above the header and the total below the data, and reads prices that were typed as text."""
    header = sheet.index[sheet[0] == "Month"][0]
    table = sheet.loc[header + 1 :].set_axis(["month", "units", "price"], axis=1).query("month != 'Total'")
    price = pd.to_numeric(table["price"].astype(str).str.lstrip("$"))
    return pd.DataFrame({"month": pd.to_datetime(table["month"]), "revenue": pd.to_numeric(table["units"]) * price})


sales = pd.concat(clean(sheet).assign(region=name) for name, sheet in sheets.items() if name != "Read me")
print(f"{len(sales)} rows in {sales['region'].nunique()} regions\n")

# %% Fit
sales["number"] = sales["month"].dt.month
fits = {region: smf.ols("revenue ~ number", rows).fit() for region, rows in sales.groupby("region")}
trends = pd.DataFrame(
    [(region, fit.params["number"], *fit.conf_int().loc["number"]) for region, fit in fits.items()],
    columns=["Region", "Growth a month ($)", "95% low", "95% high"],
).sort_values("Growth a month ($)", ascending=False)
fastest = trends["Region"].iloc[0]
print(trends.to_markdown(index=False, floatfmt=",.0f"))

# %% Chart
figure, axes = plt.subplots(figsize=(8, 4.5), dpi=150, layout="constrained")
for (region, rows), color in zip(sales.groupby("region"), ["#0072B2", "#009E73", "#7A7A7A", "#D55E00"], strict=True):
    months, trend = rows["month"].dt.strftime("%b"), fits[region].predict(rows)
    axes.plot(months, rows["revenue"], "o", color=color, markersize=4)
    axes.plot(months, trend, color=color, linewidth=3 if region == fastest else 1.6)
    axes.text(11.2, trend.iloc[-1], f"{region} {fits[region].params['number']:+,.0f}", color=color, va="center")
axes.set_title(f"{fastest} grew fastest (trend in dollars a month)", loc="left", weight="bold", pad=12)
axes.set(ylabel="Monthly revenue (made-up data)", ylim=(0, None), xlim=(-0.2, 11.1))
axes.yaxis.set_major_formatter("${x:,.0f}")
axes.spines[["top", "right", "left"]].set_visible(False)
axes.tick_params(length=0, pad=6)
axes.grid(axis="y", color="#E8E8E8")
picture = io.BytesIO()
figure.savefig(picture)

# %% Report
report = docx.Document()
report.add_heading("Revenue by region, 2025", 0)
report.add_paragraph(f"{fastest} grew fastest, by ${trends['Growth a month ($)'].iloc[0]:,.0f} a month.")
report.add_picture(picture, width=docx.shared.Inches(6))
table = report.add_table(rows=0, cols=len(trends.columns), style="Light List Accent 1")
for row in [trends.columns, *trends.itertuples(index=False)]:
    for cell, value in zip(table.add_row().cells, row, strict=True):
        cell.text = value if isinstance(value, str) else f"{value:,.0f}"
report.save("report.docx")
print(f"\nReport: {Path('report.docx').resolve()}")
