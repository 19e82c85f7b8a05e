"""A chart's data equals what was plotted."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import run_ok

pytestmark = [pytest.mark.slow, pytest.mark.executors("namespaces")]

# Each draws the columns of `t` against its index.
LINES = [
    "t.plot()",
    "t.plot(stacked=True)",
    "t.plot.area()",
    "t.plot(logy=True, drawstyle='steps', yerr=t / 9)",
    "t.plot(secondary_y='b', mark_right=False)",
]
BARS = ["t.plot.bar()", "t.plot.bar(stacked=True)", "t.plot.barh(stacked=True)"]
NO_PERIODS = [
    "for c in t: plt.plot(t.index, t[c], label=c)",
    "for c in t: plt.scatter(t.index, t[c], label=c)",
    "plt.bar(t.index, t.a, label='a'); plt.bar(t.index, t.b, bottom=t.a, label='b')",
    "plt.step(t.index, t.a, label='a'); plt.twinx().errorbar(t.index, t.b, 1, label='b')",
    "sns.lineplot(t, dashes=False)",
]
starts = st.dates(pd.Timestamp("1960").date(), pd.Timestamp("2035").date()).map(str)
indexes = st.one_of(
    st.builds(
        "pd.date_range({!r}, periods=3, freq={!r}, tz={!r})".format,
        starts,
        st.sampled_from(["D", "B", "W", "W-WED", "MS", "ME", "QE", "YE", "7h", "250ms"]),
        st.sampled_from([None, "Asia/Kolkata", "America/New_York"]),
    ),
    st.builds("pd.period_range({!r}, periods=3, freq={!r})".format, starts, st.sampled_from(["D", "W", "M", "Q-MAR"])),
    st.lists(st.integers(-(10**12), 10**12), min_size=3, max_size=3, unique=True)
    .map(sorted)
    .map("pd.Index({})".format),
    st.permutations(["tea", "10", "茶"]).map("pd.Index({})".format),
)
columns = st.lists(st.floats(0.001, 1e12), min_size=3, max_size=3)


def is_same(found, key):
    if isinstance(key, pd.Timestamp):
        return pd.Timestamp(found).isoformat() == key.isoformat()
    return float(found) == key if isinstance(key, int) else found == str(key)


@pytest.mark.parametrize("code", [*LINES, *BARS, *NO_PERIODS])
@settings(derandomize=True, deadline=None, database=None, max_examples=6)
@given(data=st.data(), a=columns, b=columns)
def test_the_data_is_what_was_plotted(shared, code, data, a, b):
    index = data.draw(indexes.filter(lambda each: code not in NO_PERIODS or "period_range" not in each))
    run_ok(
        shared,
        "import json; from kernelexec_kernel.libraries.matplotlib.reading import read_figure\n"
        f"t = pd.DataFrame({{'a': {a}, 'b': {b}}}, {index})\n{code}\n"
        "found = json.dumps(read_figure(plt.gcf())); plt.close()",
    )
    figure = json.loads(shared.get_variable("found"))
    points = {"a": [], "b": []}
    for chart in figure.get("subplots", [figure]):
        for series in chart["series"]:
            points[series["label"]] += zip(series["x"], series["y"], strict=True)
        for bar in chart["bars"]:
            points[bar["group"]].append((bar["label"], bar["value"]))
    for name, values in (("a", a), ("b", b)):
        assert [value for _, value in points[name]] == values
        assert all(is_same(found, key) for (found, _), key in zip(points[name], eval(index).tolist(), strict=True)), (
            points
        )
