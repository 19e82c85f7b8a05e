"""What it costs to return a chart's data along with its picture."""

from functools import partial
from statistics import mean

from benchmarks.measuring import expect, in_turns, milliseconds
from benchmarks.report import by_column, print_table
from kernelexec import BuiltInCodeExecutor, Session

ROUNDS = 30
SETUP = """
import matplotlib.pyplot as plt, numpy as np, pandas as pd
from kernelexec_kernel.libraries.matplotlib import reading
walk = np.random.default_rng(0).normal(size=100_000).cumsum()
frame = pd.DataFrame(walk[:3000].reshape(-1, 3), pd.date_range("2020-01-01", periods=1000))
"""
WITHOUT_DATA = "reading.read_figure = lambda figure: None"
CHARTS = {
    "line, 10 points": "plt.plot(walk[:10])",
    "line, 100,000 points": "plt.plot(walk)",
    "3 time series of 1,000 days": "frame.plot()",
    "36 grouped bars": "frame.head(12).reset_index(drop=True).plot.bar()",
    "4 scatter plots of 2,000 points": "for ax in plt.subplots(2, 2)[1].flat: ax.scatter(walk[:2000], walk[-2000:])",
}


def time_chart(session: Session, code: str, *, with_data: bool) -> float:
    return milliseconds(lambda: expect([bool(image.chart) for image in session.run(code).images], [with_data]))


def main() -> None:
    """A full garbage collection comes every few charts, so each side has a session of its own, and gives its mean."""
    rows = {}
    with BuiltInCodeExecutor() as executor, executor.session("alone") as alone, executor.session("full") as full:
        expect([alone.run(SETUP + WITHOUT_DATA).status, full.run(SETUP).status], ["ok", "ok"])
        for name, code in CHARTS.items():
            runs = {
                "picture alone": partial(time_chart, alone, code, with_data=False),
                "with data": partial(time_chart, full, code, with_data=True),
            }
            rows[f"{name} (ms)"] = in_turns(runs, ROUNDS, average=mean)
    print_table("Charts", by_column(rows))
