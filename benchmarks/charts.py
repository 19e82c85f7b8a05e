"""What it costs to return a chart's data along with its picture."""

from statistics import median

from benchmarks.measuring import expect, milliseconds
from kernelexec import BuiltInCodeExecutor, Session

RUNS = 30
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


def time_chart(session: Session, code: str, with_data: bool) -> float:
    expect(session.run(f"reading.read_figure = readers[{with_data}]").status, "ok")
    return milliseconds(lambda: expect([bool(image.chart) for image in session.run(code).images], [with_data]))


def time_pair(session: Session, code: str, *, data_first: bool) -> tuple[float, float]:
    """The order alternates, or a garbage collection that comes every other chart would always fall on one side."""
    times = {with_data: time_chart(session, code, with_data) for with_data in (data_first, not data_first)}
    return times[False], times[True]


def main() -> None:
    with BuiltInCodeExecutor() as executor, executor.session("charts") as session:
        expect(session.run(SETUP).status, "ok")
        print(f"\n| Chart, median of {RUNS} pairs | Picture (ms) | With data (ms) | Ratio |\n|---|---|---|---|")
        for name, code in CHARTS.items():
            pairs = [time_pair(session, code, data_first=bool(run % 2)) for run in range(RUNS)]
            bare, full = map(median, zip(*pairs, strict=True))
            ratio = median(after / before for before, after in pairs)
            print(f"| {name} | {bare:.0f} | {full:.0f} | {ratio:.2f} |", flush=True)
