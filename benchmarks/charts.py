"""What it costs to return a chart's data along with its picture."""

from functools import partial
from statistics import mean

from benchmarks.measuring import expect, in_turns, milliseconds
from benchmarks.report import by_column, print_table
from kernelexec import BuiltInCodeExecutor, Session

ROUNDS = 3
CHARTS_IN_A_RUN = 6
KINDS = {"picture alone": False, "with data": True}
SETUP = """
import matplotlib.pyplot as plt, numpy as np, pandas as pd
from kernelexec_kernel.workers.python.charts import reading
readers = {True: reading.read_figure, False: lambda figure: None}
walk = np.random.default_rng(0).normal(size=100_000).cumsum()
frame = pd.DataFrame(walk[:3000].reshape(-1, 3), pd.date_range("2020-01-01", periods=1000))
"""
CHARTS = {
    "line, 10 points": "plt.plot(walk[:10])",
    "line, 100,000 points": "plt.plot(walk)",
    "3 time series of 1,000 days": "frame.plot()",
    "36 grouped bars": "frame.head(12).reset_index(drop=True).plot.bar()",
    "4 scatter plots of 2,000 points": "for ax in plt.subplots(2, 2)[1].flat: ax.scatter(walk[:2000], walk[-2000:])",
}


def time_charts(session: Session, code: str, with_data: bool) -> float:
    """The mean of a run: a full garbage collection comes every few charts, and can take a third as long as one."""

    def draw() -> None:
        expect([bool(image.chart) for image in session.run(code).images], [with_data])

    expect(session.run(f"reading.read_figure = readers[{with_data}]").status, "ok")
    return mean(milliseconds(draw) for _ in range(CHARTS_IN_A_RUN))


def main() -> None:
    rows = {}
    with BuiltInCodeExecutor() as executor, executor.session("charts") as session:
        expect(session.run(SETUP).status, "ok")
        for name, code in CHARTS.items():
            runs = {kind: partial(time_charts, session, code, with_data) for kind, with_data in KINDS.items()}
            rows[f"{name} (ms)"] = in_turns(runs, ROUNDS)
    print_table("Charts", by_column(rows))
