import pytest

from support import cases, picture, run_ok

pytestmark = pytest.mark.slow

GROUPED = [("a", "u", 1), ("b", "u", 3), ("a", "v", 2), ("b", "v", 4)]
WIDE = "df.pivot(index='k', columns='g', values='v')"


@pytest.fixture
def chart(shared):
    def draw(code):
        result = run_ok(shared, code)
        (image,) = result.images
        assert result.errors == ""
        return image.chart

    return draw


def test_a_line_has_its_labels_ticks_and_gaps(chart):
    line = chart(
        "plt.semilogy([1, np.nan, 100], label='up'); plt.axhline(5); plt.xticks([0, 2])\n"
        "plt.gca().set(title='Growth', xlabel='Time (s)')"
    )
    assert [(each.label, each.points) for each in line.series] == [("up", [(0, 1), (1, None), (2, 100)])]
    assert (line.x_axis.unit, line.x_axis.ticks, line.x_axis.tick_labels) == ("s", [0, 2], ["0", "2"])
    assert line.summary() == (
        'line chart "Growth"; x: Time (s); y: unlabelled (log scale)\n  up (3 points): 0: 1, 1: missing, 2: 100'
    )


@pytest.mark.parametrize(
    ("code", "scale", "first"),
    cases(
        dates=("plt.plot(df.d, df.v)", "datetime", ["2024-01-01", "2024-01-02"]),
        pandas_days=("df.plot(x='d', y='v')", "datetime", ["2024-01-01", "2024-01-02"]),
        pandas_months=(
            "pd.Series([1, 2], pd.period_range('2024-01', periods=2, freq='M')).plot()",
            "datetime",
            ["2024-01-01", "2024-02-01"],
        ),
        pandas_business_days=(
            "pd.Series(range(9), pd.bdate_range('2024-01-05', periods=9)).plot()",
            "datetime",
            ["2024-01-05", "2024-01-08"],
        ),
        categories=("plt.scatter(df.g, df.v)", "categorical", ["u", "v"]),
        pandas_text=("pd.Series(range(26), [chr(97 + n) for n in range(26)]).plot()", "categorical", ["a", "b"]),
    ),
)
def test_positions_are_dates_and_categories(chart, code, scale, first):
    found = chart(code)
    assert (found.x_axis.scale, found.series[0].x[:2]) == (scale, first)


@pytest.mark.parametrize(
    "code",
    cases(
        grouped=f"{WIDE}.plot.bar()",
        stacked_horizontal=f"{WIDE}.plot.barh(stacked=True)",
        seaborn="sns.barplot(pd.concat([df, df], ignore_index=True), x='k', y='v', hue='g')",
        plotly="px.bar(df, x='k', y='v', color='g', barmode='group')",
    ),
)
def test_bars(chart, code):
    found = chart(code)
    assert [(bar.label, bar.group, bar.value) for bar in found.bars] == GROUPED
    assert (found.type, found.series, found.horizontal) == ("bar", [], "barh" in code)


@pytest.mark.parametrize(
    "code", ["plt.hist(v, 3, rwidth=0.5)", "plt.hist(v, 3, histtype='step')", "sns.histplot(v, bins=3)"]
)
def test_histograms(chart, code):
    found = chart(f"v = [0, 0, 1, 3]; {code}")
    assert found.type == "histogram"
    assert [(bar.start, bar.end, bar.value) for bar in found.bars] == [(0, 1, 2), (1, 2, 1), (2, 3, 1)]


def test_a_saved_figure_of_subplots(chart):
    pie, box, dots, other = chart(
        "f, (a, b, c, d) = plt.subplots(4); a.pie([1, 3], labels=['p', 'q'])\n"
        "pd.DataFrame({'n': [1, 2, 3, 4, 99]}).plot.box(ax=b); sns.scatterplot(df, x='v', y='v', hue='g', ax=c)\n"
        "f.colorbar(d.imshow([[1]])); f.savefig('a.png'); plt.close()"
    ).subplots
    assert [(each.label, each.value, each.angle) for each in pie.slices] == [("p", 1, 90), ("q", 3, 270)]
    assert [(each.label, each.min, each.median, each.max, each.outliers) for each in box.boxes] == [
        ("n", 1, 3, 4, [99])
    ]
    assert [(each.label, each.y) for each in dots.series] == [("u", [1, 3]), ("v", [2, 4])]
    assert other.type == "unknown"


def test_thinning_keeps_the_extremes(chart):
    found = chart("y = np.zeros(100_001); y[[777, 55_555]] = 9, -9; y[2000:4000] = np.nan; plt.plot(y)")
    (series,) = found.series
    assert (series.length, found.truncated, None in series.y) == (100_001, True, True)
    assert len(series.x) <= 500
    assert {(0, 0), (777, 9), (55_555, -9), (100_000, 0)} <= set(series.points)
    assert "lowest -9 at 55555, highest 9 at 777" in found.summary()


def test_a_figure_is_bounded(chart):
    found = chart("plt.plot(np.sin(np.arange(60_000)).reshape(-1, 60))")
    assert len(found.series) == 50
    assert sum(len(series.x) for series in found.series) <= 5000
    assert len(found.summary()) == 2000


@pytest.mark.parametrize("extras", [3, {"chart": {"type": "line", "series": [{}]}, "notices": 3}])
def test_invalid_chart_data_is_dropped(chart, extras):
    assert chart(f"display({{'image/png': {picture()!r}}}, raw=True, metadata={{'kernelexec': {extras}}})") is None
