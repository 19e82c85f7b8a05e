# %% [markdown]
# Which region is growing fastest? The figures in sales.csv are made up.
# Run this from the repository's root: `kernelexec run examples/analysis.py`.
# Each cell is one turn, and finds the variables that the earlier ones left.

# %% Load
import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("examples/sales.csv", parse_dates=["month"])
print(f"{len(sales)} rows of made-up sales in {sales['region'].nunique()} regions\n")

# %% Aggregate
sales["revenue"] = sales["units"] * sales["unit_price"]
monthly = sales.pivot_table(index="month", columns="region", values="revenue", aggfunc="sum")
growth = monthly.iloc[-1] / monthly.iloc[0] - 1
summary = pd.DataFrame({"revenue": monthly.sum().map("${:,.0f}".format), "growth": growth.map("{:+.0%}".format)})
print(summary)

# %% Chart
figure, axes = plt.subplots(figsize=(8, 4.5), dpi=150)
months = monthly.index.strftime("%b")
for region, color in zip(monthly, ["#0072B2", "#009E73", "#7A7A7A", "#D55E00"], strict=True):
    axes.plot(months, monthly[region], color=color, linewidth=3 if region == growth.idxmax() else 1.6)
    axes.text(len(months) - 0.85, monthly[region].iloc[-1], f"{region} {growth[region]:+.0%}", color=color, va="center")
axes.set_title(f"{growth.idxmax()} grew fastest from January to December", loc="left", weight="bold", pad=12)
axes.set(ylabel="Monthly revenue (made-up data)", ylim=(0, None), xlim=(0, len(months) - 1))
axes.yaxis.set_major_formatter("${x:,.0f}")
axes.spines[["top", "right", "left"]].set_visible(False)
axes.tick_params(length=0, pad=6)
axes.grid(axis="y", color="#E8E8E8")
plt.show()
